"""One data set of the past, and how to load its samples."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_pastacc.core.data.digests import item_digests
from lightning_pastacc.core.data.randomness import isolated_generators
from lightning_pastacc.core.data.samplers import subset_of


@dataclass(frozen=True, eq=False)
class Source:
    """A data set with its loader's settings. A *row* is a position among the samples that count."""

    dataset: Any
    length: int  # of the data set, when it was given
    subset: np.ndarray | None = None  # the data set's indices that count; `None` for all
    collate: Callable[[list[Any]], Any] = default_collate
    batch_size: int = 128
    loader: DataLoader | None = None

    @classmethod
    def of(cls, given: Any) -> Source:
        """Take a Dataset or a DataLoader, and refuse one that cannot be read by index."""
        dataset: Any = given.dataset if isinstance(given, DataLoader) else given
        if isinstance(dataset, data.IterableDataset):
            raise TypeError(
                "An IterableDataset cannot be the past: samples are read by index. Use a map-style Dataset."
            )
        if isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(f"The past must be a map-style Dataset or a DataLoader, not a {type(dataset).__name__}.")
        if isinstance(dataset, list | tuple) and dataset and isinstance(dataset[0], Dataset | DataLoader):
            raise TypeError('Give several data sets as a mapping of names: {"january": ..., "february": ...}.')
        source = cls._of_loader(given) if isinstance(given, DataLoader) else cls(dataset, len(dataset))
        if not len(source):
            raise ValueError("A past data set is empty. Pass the test samples whose accuracy you want to follow.")
        return source

    @classmethod
    def _of_loader(cls, loader: DataLoader) -> Source:
        batches: Any = loader.batch_sampler
        if batches is None:
            raise ValueError("The past's DataLoader has batch_size=None. Give it single samples and a batch size.")
        length = len(loader.dataset)  # type: ignore[arg-type]
        with isolated_generators():
            subset = subset_of(batches, length)
            batch_size = batches.batch_size if type(batches) is data.BatchSampler else max(map(len, batches), default=1)
        loader = copy(loader)
        loader._iterator = None  # persistent workers that have run cannot be sent to a spawned process
        return cls(loader.dataset, length, subset, loader.collate_fn, batch_size, loader)

    def __len__(self) -> int:
        return self.length if self.subset is None else len(self.subset)

    @property
    def workers(self) -> int:
        return 0 if self.loader is None else self.loader.num_workers

    def refreshed(self) -> Source:
        """The source as it is now: its owner may have added or removed samples in place."""
        if len(self.dataset) == self.length:
            return self
        return Source.of(self.dataset if self.loader is None else self.loader)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        """The data set's own indices of these rows."""
        return (rows if self.subset is None else self.subset[rows]).astype(np.int64)

    def items(self, rows: np.ndarray) -> list[Any]:
        ids = self.ids(rows).tolist()
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(ids)
        return [self.dataset[i] for i in ids]

    @cached_property
    def collates_itself(self) -> bool:
        """Whether the data set's `__getitems__` returns a whole batch, in place of a list of samples."""
        if not getattr(self.dataset, "__getitems__", None):
            return False
        with isolated_generators():
            items = self.items(np.array([0]))
        return not (isinstance(items, list) and len(items) == 1)

    @cached_property
    def layout(self) -> tuple[Any, ...]:
        """What two sources must have in common to share a batch."""
        if self.collates_itself:
            return (id(self),)
        shapes = [(type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in self._first]
        return id(self.collate), self.batch_size, self.workers > 0, tuple(shapes)

    def same_as(self, other: Source) -> bool:
        """Whether both hold the same samples in the same order. Reading stops at the first difference."""
        if len(self) != len(other):
            return False
        if self.collate is not other.collate and not _same(self._first_batch, other._first_batch):
            return False
        if self.dataset is other.dataset:
            rows = np.arange(len(self))
            return np.array_equal(self.ids(rows), other.ids(rows))
        rest = ((self._leaves(row), other._leaves(row)) for row in range(1, len(self)))
        return all(_same(a, b) for a, b in chain([(self._first, other._first)], rest))

    @cached_property
    def first_digest(self) -> int:
        """Of the first sample, whether its numbers are tensors or plain. Sources that are the same share it."""
        leaves = [leaf.item() if getattr(leaf, "ndim", None) == 0 else leaf for leaf in self._first]
        return int(item_digests([leaves])[0])

    @cached_property
    def _first(self) -> list[Any]:
        return self._leaves(0)

    @cached_property
    def _first_batch(self) -> list[Any]:
        with isolated_generators():
            return list(_flatten(self.collate(self.items(np.array([0])))))

    def _leaves(self, row: int) -> list[Any]:
        with isolated_generators():
            return list(_flatten(self.items(np.array([row]))))


def _flatten(item: Any) -> Iterator[Any]:
    if isinstance(item, Mapping):
        item = list(item.items())
    if isinstance(item, list | tuple):
        for part in item:
            yield from _flatten(part)
    else:
        yield item


def _same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(_equal, a, b))


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    return np.array_equal(a, b)
