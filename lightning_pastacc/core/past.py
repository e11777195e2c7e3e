"""The past: named data sets, addressed by one running index."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_pastacc.core.randomness import isolated_generators

PastData = Dataset | DataLoader | Mapping[str, Dataset | DataLoader]


@dataclass(frozen=True, eq=False)
class Source:
    """One data set and how to load it. `subset` holds the data set's indices that count, or `None` for all."""

    dataset: Any
    subset: np.ndarray | None = None
    collate: Callable[[list[Any]], Any] = default_collate
    batch_size: int = 128
    loader: DataLoader | None = None

    @classmethod
    def of(cls, given: Any) -> "Source":
        dataset = given.dataset if isinstance(given, DataLoader) else given
        if isinstance(dataset, data.IterableDataset):
            raise TypeError(
                "An IterableDataset cannot be the past: samples are read by index. Use a map-style Dataset."
            )
        if isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(f"The past must be a map-style Dataset or a DataLoader, not a {type(dataset).__name__}.")
        if isinstance(dataset, list | tuple) and dataset and isinstance(dataset[0], Dataset | DataLoader):
            raise TypeError('Give several data sets as a mapping of names: {"january": ..., "february": ...}.')
        source = cls._of_loader(given) if isinstance(given, DataLoader) else cls(dataset)
        if not len(source):
            raise ValueError("A past data set is empty. Pass the test samples whose accuracy you want to follow.")
        return source

    @classmethod
    def _of_loader(cls, loader: DataLoader) -> "Source":
        batches: Any = loader.batch_sampler
        if batches is None:
            raise ValueError("The past's DataLoader has batch_size=None. Give it single samples and a batch size.")
        with isolated_generators():
            if type(batches) is data.BatchSampler:
                subset, size = _subset(batches.sampler, len(loader.dataset)), batches.batch_size  # type: ignore[arg-type]
            else:
                subset, size = _fixed_draw(lambda: chain.from_iterable(batches)), max(map(len, batches), default=1)
        return cls(loader.dataset, subset, loader.collate_fn, size, loader)

    def __len__(self) -> int:
        return len(self.dataset if self.subset is None else self.subset)

    def ids(self, rows: np.ndarray) -> list[int]:
        """The data set's own indices of these rows."""
        return (rows if self.subset is None else self.subset[rows]).tolist()

    def items(self, rows: np.ndarray) -> list[Any]:
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(self.ids(rows))
        return [self.dataset[i] for i in self.ids(rows)]

    @cached_property
    def first(self) -> list[Any]:
        return self._leaves(0)

    @cached_property
    def layout(self) -> tuple[Any, ...]:
        """Sources of equal layout can share a batch."""
        shapes = tuple((type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in self.first)
        return id(self.collate), self.batch_size, shapes

    def same_as(self, other: "Source") -> bool:
        """Whether both hold the same samples in the same order. Reading stops at the first difference."""
        if len(self) != len(other):
            return False
        if self.collate is not other.collate and not _same(self._first_batch, other._first_batch):
            return False
        if self.dataset is other.dataset:
            rows = np.arange(len(self))
            return self.ids(rows) == other.ids(rows)
        rest = ((self._leaves(row), other._leaves(row)) for row in range(1, len(self)))
        return all(_same(a, b) for a, b in chain([(self.first, other.first)], rest))

    @cached_property
    def _first_batch(self) -> list[Any]:
        with isolated_generators():
            return list(_flatten(self.collate(self.items(np.array([0])))))

    def _leaves(self, row: int) -> list[Any]:
        with isolated_generators():
            return list(_flatten(self.items(np.array([row]))))


def _subset(sampler: Any, length: int) -> np.ndarray | None:
    if type(sampler) is data.DistributedSampler:
        return None
    whole = type(sampler) in (data.SequentialSampler, data.RandomSampler) and not getattr(sampler, "replacement", False)
    if whole and len(sampler) == length:
        return None
    return _fixed_draw(lambda: iter(sampler.indices if type(sampler) is data.SubsetRandomSampler else sampler))


def _fixed_draw(draw: Callable[[], Iterator[int]]) -> np.ndarray:
    first, second = (np.sort(np.fromiter(draw(), np.int64)) for _ in range(2))
    if not np.array_equal(first, second):
        raise ValueError("The past's sampler picks other samples on each pass. Use a fixed subset, or no sampler.")
    return first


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


class Past(Dataset):
    """Immutable. Indexing it with an array of running indices gives one collated batch."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = dict(sources)
        self.sizes = {name: len(source) for name, source in sources.items()}
        self.offsets = np.cumsum([0, *self.sizes.values()])
        if self.offsets[-1] >= 2**31:
            raise ValueError(f"The past may hold up to 2**31 - 1 samples, not {self.offsets[-1]:,}. Give a part of it.")

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def add(self, given: Any, name: str | None = None) -> "Past":
        """With one data set more, or a mapping of them. One that is there already changes nothing."""
        if isinstance(given, Mapping):
            past = self
            for key, part in given.items():
                past = past.add(part, str(key))
            return past
        source = Source.of(given)
        if any(source.same_as(other) for other in self.sources.values()):
            return self
        if name in self.sources:
            raise ValueError(f"The past holds other data named {name!r}. Use a new name, or remove_past({name!r}).")
        defaults = ("past", *(f"past_{i}" for i in range(2, len(self.sources) + 2)))
        name = name or next(free for free in defaults if free not in self.sources)
        return Past({**self.sources, name: source})

    def without(self, name: str) -> "Past":
        return Past({key: source for key, source in self.sources.items() if key != name})

    def indices(self, names: Sequence[str]) -> np.ndarray:
        """The running indices of these data sets."""
        ranges = zip(self.sources, self.offsets, self.offsets[1:])
        return np.concatenate([np.arange(start, stop, dtype=np.int32) for name, start, stop in ranges if name in names])

    def dataset_of(self, indices: np.ndarray) -> np.ndarray:
        return self.offsets.searchsorted(indices, side="right") - 1

    def split(self, indices: np.ndarray) -> Iterator[tuple[str, Source, np.ndarray]]:
        """Ascending running indices as (name, source, rows) for each data set that they touch."""
        cuts = indices.searchsorted(self.offsets)
        named = list(self.sources.items())
        for i in np.flatnonzero(np.diff(cuts)):
            yield *named[i], indices[cuts[i] : cuts[i + 1]] - self.offsets[i]

    def __getitem__(self, indices: np.ndarray) -> Any:
        parts = [(source, rows) for _, source, rows in self.split(indices)]
        if all(type(s.dataset) is data.TensorDataset and s.collate is default_collate for s, _ in parts):
            columns = zip(*(source.dataset[torch.tensor(source.ids(rows))] for source, rows in parts))
            return [torch.cat(column) if len(parts) > 1 else column[0] for column in columns]
        items = [source.items(rows) for source, rows in parts]
        return parts[0][0].collate(items[0] if len(items) == 1 else list(chain.from_iterable(items)))
