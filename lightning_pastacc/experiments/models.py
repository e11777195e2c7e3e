"""The runner's networks, and the LightningModule that trains any of them."""

import inspect
import math
from collections.abc import Callable, Sequence

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models

from lightning_pastacc.experiments.data import Data


def mlp(shape: Sequence[int], classes: int, hidden: int = 1000, activation: str = "ReLU") -> nn.Module:
    """The paper's MLP: one hidden layer. `activation` names a class of `torch.nn`."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), hidden), getattr(nn, activation)(), nn.Linear(hidden, classes)
    )


def cnn(shape: Sequence[int], classes: int, batch_norm: bool = False, activation: str = "ReLU") -> nn.Module:
    """The paper's CNN: two 3×3 convolutions, each pooled."""
    channels, height, width = image_shape(shape)
    layers: list[nn.Module] = []
    for before, after in ((channels, 16), (16, 32)):
        norm = [nn.BatchNorm2d(after)] if batch_norm else []
        layers += [nn.Conv2d(before, after, 3, padding=1), *norm, getattr(nn, activation)(), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), classes))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # pools far faster on a CPU


def resnet18(shape: Sequence[int], classes: int) -> nn.Module:
    network = models.resnet18(num_classes=classes)
    network.conv1 = nn.Conv2d(image_shape(shape)[0], 64, 7, stride=2, padding=3, bias=False)
    return network


class RowGRU(nn.Module):
    """Reads an image row by row. No setting of any method was tuned on this architecture."""

    def __init__(self, shape: Sequence[int], classes: int, hidden: int = 64) -> None:
        super().__init__()
        channels, _, width = image_shape(shape)
        self.gru, self.head = nn.GRU(channels * width, hidden, batch_first=True), nn.Linear(hidden, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.gru(images.transpose(1, 2).flatten(2))[1][-1])


def image_shape(shape: Sequence[int]) -> Sequence[int]:
    if len(shape) != 3:
        raise ValueError(f"This model needs images (channels, height, width), not shape {shape}. Use model=mlp.")
    return shape


def build_network(factory: Callable[..., nn.Module], data: Data) -> nn.Module:
    """Call a `model._target_`, with the data's `shape` and `classes` if it has parameters of those names."""
    wanted = inspect.signature(factory).parameters
    return factory(**{name: getattr(data, name) for name in ("shape", "classes") if name in wanted})


class Classifier(LightningModule):
    """Trains a network with cross-entropy, and a fresh optimiser for each fit."""

    def __init__(self, network: nn.Module, optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam) -> None:
        super().__init__()
        self.network = network
        self.make_optimizer = optimizer

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch: Sequence[Tensor]) -> None:
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_model(self) -> None:
        if self.device_mesh is not None:  # ModelParallelStrategy leaves the sharding to the module
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.parameters())
