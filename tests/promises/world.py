"""A model and a past that can be changed in every way that the promises speak of."""

from itertools import count

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

FEATURES = 4


class Net(pl.LightningModule):
    """One step of training adds `push` to class 0's logit. `offset` stands for code: no weight shows it."""

    def __init__(self):
        super().__init__()
        self.body = nn.Identity()
        self.head = identity(3)
        self.offset = 0.0
        self.push = 0.0
        self.grows = False

    def forward(self, x):
        return self.head(self.body(x + self.offset * torch.eye(FEATURES)[1]))

    def training_step(self, batch):
        return -self.push * self.head.bias[0]

    def on_train_epoch_end(self):
        if self.grows:
            self.grow_head()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

    def grow_head(self):
        old = self.head
        self.head = identity(4)
        self.head.bias.data[: old.out_features] = old.bias.data

    def add_layer(self):
        self.body = identity(FEATURES)


def identity(outputs):
    layer = nn.Linear(FEATURES, outputs)
    nn.init.eye_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class World:
    """What all the data sets share: a source of new samples, the preprocessing, and a read that is due to fail."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        self.numbers = count()
        self.shift = 0.0
        self.reads_left = None

    def samples(self, size, classes):
        """(ids, inputs, labels) of samples that never existed before."""
        y = torch.randint(classes, (size,), generator=self.generator)
        x = 2.5 * F.one_hot(y, FEATURES) + torch.randn(size, FEATURES, generator=self.generator)
        return torch.tensor([next(self.numbers) for _ in range(size)]), x, y

    def read(self):
        if self.reads_left == 0:
            self.reads_left = None
            raise OSError("a bad read")
        if self.reads_left:
            self.reads_left -= 1


def preprocessed(x, shift):
    return x + shift * torch.eye(FEATURES)[2]


class Samples(Dataset):
    def __init__(self, world, size, classes):
        self.world = world
        self.classes = classes
        self.ids, self.x, self.y = world.samples(size, classes)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        self.world.read()
        return list(zip(preprocessed(self.x[indices], self.world.shift), self.y[indices].tolist()))

    def splice(self, start, stop, size):
        """Put `size` new samples in the place of those from `start` to `stop`."""
        columns = zip((self.ids, self.x, self.y), self.world.samples(size, self.classes))
        self.ids, self.x, self.y = (torch.cat([old[:start], new, old[stop:]]) for old, new in columns)
