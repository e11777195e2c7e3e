"""Where each data set lies in a running index, and the named sets of samples that totals are kept for."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Layout:
    """Data sets of these sizes, laid end to end."""

    sizes: dict[str, int]

    def __eq__(self, other: object) -> bool:
        """The order counts too."""
        return isinstance(other, Layout) and list(self.sizes.items()) == list(other.sizes.items())

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes.values()])

    @cached_property
    def spans(self) -> dict[str, slice]:
        return dict(zip(self.sizes, map(slice, self.offsets[:-1].tolist(), self.offsets[1:].tolist())))

    @property
    def total(self) -> int:
        return int(self.offsets[-1])

    def indices(self, names: Collection[str] | None = None) -> np.ndarray:
        """The running indices of these data sets, or of all, ascending."""
        if names is None:
            return np.arange(self.total, dtype=np.int32)
        parts = [np.arange(span.start, span.stop, dtype=np.int32) for name, span in self.spans.items() if name in names]
        return np.concatenate([np.empty(0, np.int32), *parts])

    def dataset_of(self, indices: np.ndarray) -> np.ndarray:
        return self.offsets.searchsorted(indices, side="right") - 1

    def names_of(self, indices: np.ndarray) -> list[str]:
        """The data sets that these indices touch."""
        names = list(self.sizes)
        return [names[i] for i in np.unique(self.dataset_of(indices))]


@dataclass(frozen=True)
class Slices:
    """The sets of samples that are reported and gated: all of them, then each class, then each data set.

    An array over slices has them in that order.
    """

    classes: int
    datasets: Layout

    def __len__(self) -> int:
        return 1 + self.classes + len(self.datasets.sizes)

    @property
    def of_classes(self) -> slice:
        return slice(1, 1 + self.classes)

    @property
    def of_datasets(self) -> slice:
        return slice(1 + self.classes, None)

    def sums(self, values: np.ndarray, labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Add up, in each slice, one value for each of the samples at `indices`."""
        by_class = np.bincount(labels, values, self.classes)
        by_dataset = np.bincount(self.datasets.dataset_of(indices), values, len(self.datasets.sizes))
        return np.concatenate([[by_class.sum()], by_class, by_dataset])

    def counts(self, flags: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Count, in each slice, one flag for each sample."""
        by_class = np.bincount(labels[flags], minlength=self.classes)
        by_dataset = [np.count_nonzero(flags[span]) for span in self.datasets.spans.values()]
        return np.hstack([sum(by_dataset), by_class, by_dataset])

    def union(self, chosen: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """For each sample, whether one of the `chosen` classes and data sets holds it."""
        wanted = np.isin(np.arange(len(self)), chosen)
        return wanted[self.of_classes][labels] | wanted[self.of_datasets].repeat(np.diff(self.datasets.offsets))
