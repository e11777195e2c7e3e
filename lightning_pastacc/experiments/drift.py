"""Ways for the data to change. Each maps (inputs, labels) of one update's part, given the update's number."""

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from lightning_pastacc.experiments.models import image_shape

type Part = tuple[Tensor, Tensor]


def rotation(x: Tensor, y: Tensor, update: int, degrees: float, **_: object) -> Part:
    image_shape(x.shape[1:])
    return F.rotate(x, degrees * update, F.InterpolationMode.BILINEAR), y


def noise(x: Tensor, y: Tensor, update: int, deviation: float, **_: object) -> Part:
    return x + deviation * update * torch.randn_like(x), y


def contrast(x: Tensor, y: Tensor, update: int, loss: float, **_: object) -> Part:
    mean = x.mean(tuple(range(1, x.ndim)), keepdim=True)
    return mean + (x - mean) * (1 - loss) ** update, y


def skew(x: Tensor, y: Tensor, update: int, keep: float, classes: int, **_: object) -> Part:
    """A third of the classes is in season, and the season moves on by one class with each update."""
    kept = ((y - update) % classes < max(1, classes // 3)) | (torch.rand(len(y)) < keep)
    kept[0] = True
    return x[kept], y[kept]


def mislabelled(x: Tensor, y: Tensor, update: int, every: int, share: float, classes: int, training: bool) -> Part:
    """Each `every`-th update trains on random labels. The test parts keep the true ones."""
    if not training or update % every:
        return x, y
    return x, torch.where(torch.rand(len(y)) < share, torch.randint_like(y, classes), y)
