"""Section 4.1 of the paper: two thirds of the data are Dataset 0, and the rest is shared equally among the updates."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.data import TensorDataset

from lightning_pastacc.experiments.data import Data, take
from lightning_pastacc.experiments.drift import Part


class Episode(NamedTuple):
    train: TensorDataset
    test: TensorDataset


def episodes(
    data: Data, updates: int, past: int | None = None, drift: Callable[..., Part] | None = None
) -> list[Episode]:
    """Dataset 0, then one episode for each update. Training samples make Dataset 0's test part up to `past`."""
    train, test = (part if data.ordered else take(part, torch.randperm(len(part))) for part in (data.train, data.test))
    first_test = len(test) * 2 // 3
    if past is not None:
        if data.ordered or not first_test <= past < first_test + len(train):
            most = first_test if data.ordered else first_test + len(train) - 1
            raise ValueError(f"past must be from {first_test} to {most} for this data, not {past}. Streams take none.")
        moved, train = take(train, slice(past - first_test)), take(train, slice(past - first_test, None))
        test, first_test = TensorDataset(*map(torch.cat, zip(moved.tensors, test.tensors))), past
    first_train = len(train) * 2 // 3
    if not 1 <= updates <= (most := min(len(train) - first_train, len(test) - first_test)):
        raise ValueError(f"This data has enough samples for 1 to {most} updates, not {updates}. Lower `updates`.")

    def parts(dataset: TensorDataset, first: int, training: bool) -> list[TensorDataset]:
        later = [dataset[rows] for rows in torch.arange(first, len(dataset)).tensor_split(updates)]
        if drift:
            later = [drift(*part, update=u, classes=data.classes, training=training) for u, part in enumerate(later, 1)]
        return [take(dataset, slice(first)), *(TensorDataset(*part) for part in later)]

    return list(map(Episode, parts(train, first_train, True), parts(test, first_test, False)))
