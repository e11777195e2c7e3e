"""A user's images, in one folder for each class."""

from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

from lightning_pastacc.experiments.data import Data, decode, hold_out, stack, to_unit


def image_folder(path: str, test_path: str | None = None, size: int = 64) -> Data:
    """Images at `path/CLASS/...`, resized and held in memory. Without `test_path`, a quarter of them are test data."""
    images, classes = _read(path, size)
    if len(classes) < 2 or ("train" in classes and {"test", "val", "valid", "validation"} & set(classes)):
        raise ValueError(
            f"{path} holds the folders {classes}, which do not look like classes. Point data.path at a folder of "
            "two or more class folders, and data.test_path at the test images if they are apart."
        )
    if test_path is None:
        return Data(*hold_out(images), class_names=tuple(classes))
    test, test_classes = _read(test_path, size)
    if unknown := sorted(set(test_classes) - set(classes)):
        raise ValueError(f"{test_path} has the classes {unknown}, which {path} lacks. Name the folders alike.")
    labels = torch.tensor([classes.index(name) for name in test_classes])[test.tensors[1]]
    return Data(images, TensorDataset(test.tensors[0], labels), class_names=tuple(classes))


class _VisibleFolders(ImageFolder):
    """Leaves out hidden folders, such as .ipynb_checkpoints."""

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        classes = [name for name in super().find_classes(directory)[0] if not name.startswith(".")]
        return classes, {name: label for label, name in enumerate(classes)}


def _read(path: str, size: int) -> tuple[TensorDataset, list[str]]:
    if not Path(path).is_dir():
        raise FileNotFoundError(f"{path} is not a folder. Give one that has a subfolder of images for each class.")
    folder = _VisibleFolders(path, transform=decode(size), loader=_upright)
    return to_unit(*stack(folder).tensors), folder.classes


def _upright(path: str) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.mode in ("I", "I;16", "F"):
                raise ValueError(f"{path} has more than 8 bits a pixel, and would be clipped. Convert it to 8 bits.")
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise ValueError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error
