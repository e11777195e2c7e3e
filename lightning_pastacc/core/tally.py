"""Broken and fixed samples, counted or estimated for each group that we report on, and their intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from lightning_pastacc.core.margins import Reading
from lightning_pastacc.core.results import Change


@dataclass(frozen=True, eq=False)
class Groups:
    """Arrays over groups hold the whole past first, then each class, then each data set."""

    classes: int
    sizes: dict[str, int]

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes.values()])

    @property
    def of_classes(self) -> slice:
        return slice(1, 1 + self.classes)

    @property
    def of_datasets(self) -> slice:
        return slice(1 + self.classes, None)

    def sums(self, values: np.ndarray, labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Add up one value for each of the samples at `indices`."""
        datasets = self.offsets.searchsorted(indices, side="right") - 1
        by_class, by_dataset = np.bincount(labels, values, self.classes), np.bincount(datasets, values, len(self.sizes))
        return np.concatenate([[by_class.sum()], by_class, by_dataset])

    def counts(self, flags: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Count one flag for each sample of the past."""
        by_dataset = [np.count_nonzero(part) for part in np.split(flags, self.offsets[1:-1])]
        return np.concatenate([[sum(by_dataset)], np.bincount(labels[flags], minlength=self.classes), by_dataset])

    def change(self, size: np.ndarray, **columns: np.ndarray) -> Change:
        """A `Change` from its fields in samples. A group with no sample is left out."""
        present = np.flatnonzero(size)
        shares = zip(*((column[present] / size[present]).tolist() for column in columns.values()))
        rows = {int(g): {**dict(zip(columns, row)), "size": int(size[g])} for g, row in zip(present, shares)}
        per_class = {k: Change(**rows[1 + k]) for k in range(self.classes) if 1 + k in rows}
        per_dataset = {name: Change(**rows[g]) for g, name in enumerate(self.sizes, 1 + self.classes) if g in rows}
        return Change(**rows[0], per_class=per_class, per_dataset=per_dataset)


@dataclass(frozen=True, eq=False)
class Tally:
    """All in samples. The fields with two rows hold the low side, then the high side."""

    groups: Groups
    size: np.ndarray
    before: np.ndarray | None
    broken: np.ndarray
    delta: np.ndarray
    variance: np.ndarray
    heaviest: np.ndarray  # the most unread samples that one drawn sample stands for
    limits: np.ndarray  # if every unread sample had flipped one way

    @classmethod
    def exact(cls, groups: Groups, before: Reading, after: Reading) -> "Tally":
        was, now = before.right, after.right
        size, right, broken, fixed = (
            groups.counts(flags, before.labels) for flags in (np.ones_like(was), was, was & ~now, now & ~was)
        )
        delta, zero = fixed - broken, np.zeros(len(size))
        return cls(groups, size, right, broken, delta, zero, np.stack([zero, zero]), np.stack([delta, delta]))

    def bounds(self, tail: float) -> np.ndarray:
        """Low and high bounds, each wrong with probability at most about `tail`.

        If the truth lay d from the estimate, the flips that we missed could all sit on the most thinly drawn
        samples, of weight w, and would add w × d to the variance. So d solves d² = z²(variance + w × d). This is
        Wilson's interval for an even draw, and it stays honest when the draw has seen no flip at all.
        """
        z = ndtri(1 - tail)
        unseen = z**2 * self.heaviest / 2
        reach = unseen + np.sqrt(unseen**2 + z**2 * self.variance)
        return (self.delta + reach * [[-1], [1]]).clip(*self.limits)

    def change(self) -> Change:
        low, high = self.bounds(0.025)
        known = {} if self.before is None else {"before": self.before}
        fixed = self.broken + self.delta
        return self.groups.change(
            self.size, delta=self.delta, low=low, high=high, broken=self.broken, fixed=fixed, **known
        )
