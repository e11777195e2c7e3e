"""Large image networks under a small fully connected head, as in "A Case for Dataset Specific Profiling"."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models
from torchvision.transforms import v2

from lightning_pastacc.experiments.models import image_shape


class AsColour(nn.Module):
    """Repeats a grey image's channel, and enlarges an image that is smaller than `min_size`."""

    def __init__(self, shape: Sequence[int], min_size: int) -> None:
        super().__init__()
        channels, *sides = image_shape(shape)
        if channels not in (1, 3):
            raise ValueError(f"This model needs images of 1 or 3 channels, not {channels}. Use model=cnn.")
        self.size = [max(side, min_size) for side in sides]

    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(images, self.size, mode="bilinear").expand(-1, 3, -1, -1)


def from_torchvision(
    shape: Sequence[int],
    classes: int,
    name: str,
    min_size: int = 32,
    hidden: int = 128,
    activation: str = "ReLU",
    **options: Any,
) -> nn.Module:
    """A torchvision classifier by name, randomly initialised. `options` go to its constructor."""
    backbone = models.get_model(name, num_classes=hidden, **options)
    return nn.Sequential(AsColour(shape, min_size), backbone, *_head(hidden, activation, classes))


def pretrained(
    shape: Sequence[int], classes: int, name: str, min_size: int = 32, hidden: int = 128, activation: str = "ReLU"
) -> nn.Module:
    """A timm model with its pretrained weights and its own input normalisation. Every layer trains."""
    try:
        import timm
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("model=pretrained needs timm. Run: pip install timm") from error
    backbone: Any = timm.create_model(name, pretrained=True, num_classes=hidden)
    normalise = v2.Normalize(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])
    return nn.Sequential(AsColour(shape, min_size), normalise, backbone, *_head(hidden, activation, classes))


def _head(hidden: int, activation: str, classes: int) -> list[nn.Module]:
    """The backbone's own last layer is the head's hidden one."""
    return [getattr(nn, activation)(), nn.Linear(hidden, classes)]
