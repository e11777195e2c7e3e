"""Small models and data, and the independent truth that the product is compared with."""

import os
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchmetrics.functional.classification import multiclass_accuracy

ROOT = Path(__file__).parents[1]
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False, "logger": False}


def blobs(size=600, seed=0, classes=4, features=8):
    """Overlapping classes, so that small updates flip some samples."""
    centres = torch.randn(classes, features, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (size,), generator=generator)
    return TensorDataset(centres[y] + 1.3 * torch.randn(size, features, generator=generator), y)


def mislabelled(data):
    x, y = data.tensors
    return TensorDataset(x, (y + 1) % (y.max() + 1))


class Items(Dataset):
    """A data set as users write them: no fast path serves it."""

    def __init__(self, data, transform=torch.as_tensor):
        self.data, self.transform = data, transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return self.transform(x), int(y)


def network(seed=0, classes=4, norm=False):
    """Trained a little. With `norm`, it has BatchNorm and dropout."""
    torch.manual_seed(seed)
    extras = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if norm else []
    net = nn.Sequential(nn.Linear(8, 16), *extras, nn.Tanh(), nn.Linear(16, classes))
    return step(net, blobs(300, seed=50, classes=classes), steps=15, lr=0.3)


def step(net, data, steps=3, lr=0.3):
    x, y = data.tensors
    optimizer = torch.optim.SGD(net.parameters(), lr)
    for _ in range(steps):
        F.cross_entropy(net(x.to(next(net.parameters()).dtype)), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


def updated(net, seed=1, **settings):
    return step(deepcopy(net), blobs(20, seed=seed), **settings)


class Steps:
    def __init__(self, net=None, lr=0.2):
        super().__init__()
        self.net, self.lr = network() if net is None else net, lr
        self.counter = SimpleNamespace(samples=0)  # the monitor puts a plain attribute back after its passes

    @property
    def evaluated(self):
        return self.counter.samples

    @evaluated.setter
    def evaluated(self, samples):
        self.counter.samples = samples

    def forward(self, x):
        self.evaluated += 0 if self.training else len(x)
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)


class Model(Steps, pl.LightningModule):
    """`evaluated` counts the samples that it has run in eval mode."""


def trainer(*callbacks, **settings):
    return pl.Trainer(**{"max_epochs": 1, "accelerator": "cpu", **QUIET, **settings}, callbacks=list(callbacks))


def fit(model, *callbacks, data=None, seed=1, ckpt_path=None, **settings):
    made = trainer(*callbacks, **settings)
    made.fit(model, DataLoader(blobs(40, seed) if data is None else data, 10, shuffle=True), ckpt_path=ckpt_path)
    return made


def logits(model, data):
    model = deepcopy(model).eval()
    with torch.no_grad():
        return model(data.tensors[0].to(next(model.parameters())))


def accuracy(model, data, average="micro"):
    scores = logits(model, data).float().cpu()
    value = multiclass_accuracy(scores, data.tensors[1], scores.shape[1], average=average)
    return value.tolist()


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def baseline(engine):
    """What the engine holds of the model that changes count from."""
    state = engine.ledger.current()
    return state.versions[state.history.origin.before]


def python(*arguments, check=True):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment, timeout=400
    )
    assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-6000:]
    return done
