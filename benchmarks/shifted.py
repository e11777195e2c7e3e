"""Large pasts from real images: 50,000 of Fashion-MNIST, each under up to 25 fixed shifts. Labels stay true."""

import os
from functools import cache, partial
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.io import decode_image, write_png

from lightning_pastacc.experiments import models
from lightning_pastacc.experiments.data import torchvision_images

ROOT, PAST, BATCH = Path(os.environ.get("DATA_ROOT", "data")), 50_000, 256
MODELS = {"mlp": models.mlp, "cnn": models.cnn, "cnn_bn": partial(models.cnn, batch_norm=True)}
QUIET = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "accelerator": "cpu",
}


@cache
def pixels():
    x, y = torchvision_images("FashionMNIST", str(ROOT), 28).train.tensors
    return torch.nn.functional.pad((255 * x).round().byte(), (2, 2, 2, 2)), y


class Shifted(Dataset):
    def __init__(self, size, on_disk=False):
        self.size, (self.images, self.labels) = size, pixels()
        self.folder = ROOT / "shifted" if on_disk else None
        if on_disk and not (self.folder / f"{PAST - 1}.png").exists():
            self.folder.mkdir(exist_ok=True)
            for i in range(PAST):
                write_png(self.images[i], str(self.folder / f"{i}.png"))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        turn, i = divmod(index, PAST)
        top, left = divmod((turn + i) % 25, 5)
        image = decode_image(f"{self.folder}/{i}.png") if self.folder else self.images[i]
        return image[:, top : top + 28, left : left + 28] / 255, int(self.labels[i])


def past(size, on_disk=False, **settings):
    return DataLoader(Shifted(size, on_disk), BATCH, num_workers=2 * on_disk, **settings)


def new_data(size, seed):
    """From the 10,000 images that are not in the past."""
    generator, (images, labels) = torch.Generator().manual_seed(seed), pixels()
    rows = PAST + torch.randint(len(labels) - PAST, (size,), generator=generator)
    shifts = torch.randint(5, (size, 2), generator=generator).tolist()
    crops = [images[row, :, top : top + 28, left : left + 28] for row, (top, left) in zip(rows, shifts)]
    return TensorDataset(torch.stack(crops) / 255, labels[rows])


def train_and_past(size):
    """For `pastacc data._target_=...`, whose first past is two thirds of the test data."""
    return new_data(6000, 0), TensorDataset(*next(iter(DataLoader(Shifted(size), size))))


def update(model, seed, *callbacks, size=200, **settings):
    trainer = Trainer(**{"max_epochs": 1, "logger": False, **QUIET, **settings}, callbacks=list(callbacks))
    trainer.fit(model, DataLoader(new_data(size, seed), 50))
    return model


@cache
def _trained(name):
    torch.manual_seed(0)
    return update(models.Classifier(MODELS[name]((1, 28, 28), 10)), 0, size=60_000).state_dict()


def deployed(name, lr=1e-4):
    model = models.Classifier(MODELS[name]((1, 28, 28), 10), partial(torch.optim.Adam, lr=lr))
    model.load_state_dict(_trained(name))
    return model
