"""Data sets for the runner, decoded once and kept as tensors."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset
from torchvision import datasets
from torchvision.transforms import v2

from lightning_pastacc.core.files import write_atomically


@dataclass(frozen=True)
class Data:
    """Training and test samples as (float inputs, integer labels).

    `ordered` marks a stream, whose rows are in time order. `class_names` are for display.
    """

    train: TensorDataset
    test: TensorDataset
    ordered: bool = False
    class_names: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train.tensors[0].shape[1:])

    @property
    def classes(self) -> int:
        return 1 + max(int(part.tensors[1].max()) for part in (self.train, self.test))


def take(dataset: TensorDataset, rows: Any) -> TensorDataset:
    return TensorDataset(*(tensor[rows] for tensor in dataset.tensors))


def stack(dataset: Any) -> TensorDataset:
    """Read every `(x, y)` item of a map-style data set into two tensors."""
    if isinstance(dataset, TensorDataset):
        return dataset
    inputs, labels = zip(*(dataset[i] for i in range(len(dataset))))
    return TensorDataset(torch.stack([torch.as_tensor(x) for x in inputs]), torch.tensor([int(y) for y in labels]))


def hold_out(dataset: TensorDataset, every: int = 4) -> tuple[TensorDataset, TensorDataset]:
    """(train, test), with one random test row in each run of `every`, so that both keep the rows' order."""
    starts = torch.arange(0, len(dataset) - every + 1, every)
    test = torch.zeros(len(dataset), dtype=torch.bool)
    test[starts + torch.randint(every, starts.shape, generator=torch.Generator().manual_seed(0))] = True
    return take(dataset, ~test), take(dataset, test)


def as_data(loaded: Any) -> Data:
    """What a `data._target_` returned: a `Data`, a (train, test) pair, or one data set to split."""
    if isinstance(loaded, Data):
        return loaded
    if isinstance(loaded, Dataset):
        return Data(*hold_out(stack(loaded)))
    if isinstance(loaded, tuple | list) and len(loaded) == 2:
        return Data(stack(loaded[0]), stack(loaded[1]))
    raise TypeError(
        f"data._target_ returned a {type(loaded).__name__}. Return a Dataset of (x, y) items, or a (train, test) pair."
    )


def digits() -> Data:
    """scikit-learn's 1,797 digits, half of them as test data so that the past is worth estimating."""
    bunch = load_digits()
    images = torch.tensor(bunch.images / 16, dtype=torch.float32).unsqueeze(1)
    return Data(*hold_out(TensorDataset(images, torch.tensor(bunch.target)), every=2))


def decode(size: int) -> v2.Transform:
    """PIL image → uint8 tensor of `size` × `size`."""
    return v2.Compose([v2.Resize((size, size)), v2.PILToTensor()])


def to_unit(images: Tensor, labels: Tensor) -> TensorDataset:
    return TensorDataset(images.float().div_(255), labels)


@cache
def torchvision_images(kind: str, root: str, size: int) -> Data:
    """A torchvision data set by class name. It is downloaded if need be, and its decoded pixels are kept in `root`."""
    parts = []
    for split in ("train", "test"):
        file = Path(root) / f"{kind}-{split}-{size}.safetensors"
        if not file.exists():
            which = {"split": split} if kind == "GTSRB" else {"train": split == "train"}
            source = getattr(datasets, kind)(root, transform=decode(size), download=True, **which)
            write_atomically(file, save(dict(zip(("images", "labels"), stack(source).tensors))))
        parts.append(to_unit(**load_file(file)))
    return Data(parts[0], parts[1])
