"""Broken and fixed samples, counted or estimated for each slice, and their intervals."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from lightning_pastacc.core.data.slices import Slices
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.results import Change

SIDES = np.array([[-1], [1]])  # the low side, then the high side
TAIL = 0.025  # of each end of a reported interval


@dataclass(frozen=True, eq=False)
class Totals:
    """A change in each slice, counted in samples. The fields with two rows hold the low side, then the high side."""

    slices: Slices
    size: np.ndarray
    before: np.ndarray | None  # how many were right, if that is known
    broken: np.ndarray | None
    delta: np.ndarray
    variance: np.ndarray
    heaviest: np.ndarray  # the most unread samples that one drawn sample stands for
    limits: np.ndarray  # if every unread sample had flipped one way

    @classmethod
    def exact(cls, slices: Slices, before: Scores, after: Scores) -> Totals:
        was = before.right
        now = after.right
        broken = slices.counts(was & ~now, before.labels)
        delta = slices.counts(now & ~was, before.labels) - broken
        return cls(
            slices,
            size=slices.counts(np.ones_like(was), before.labels),
            before=slices.counts(was, before.labels),
            broken=broken,
            delta=delta,
            variance=np.zeros(len(slices)),
            heaviest=np.zeros((2, len(slices))),
            limits=np.stack([delta, delta]),
        )

    def bounds(self, tail: float) -> np.ndarray:
        """Low and high bounds, each wrong with probability at most about `tail`."""
        return (self.delta + reach_of(self.variance, self.heaviest, tail) * SIDES).clip(*self.limits)

    def change(self) -> Change:
        low, high = self.bounds(TAIL)
        known = {} if self.before is None else {"before": self.before}
        if self.broken is not None:
            known |= {"broken": self.broken, "fixed": self.broken + self.delta}
        return change_of(self.slices, self.size, delta=self.delta, low=low, high=high, **known)

    # A model's *accuracy* is the totals of a change to it from one that has no sample right.

    def accuracy(self) -> Totals:
        """That of the model which the change leads to."""
        assert self.before is not None
        return replace(
            self, before=0 * self.before, broken=None, delta=self.before + self.delta, limits=self.before + self.limits
        )

    def minus(self, earlier: Totals) -> Totals:
        """The change between two accuracies that were estimated from separate draws."""
        return replace(
            self,
            before=None,
            delta=self.delta - earlier.delta,
            variance=self.variance + earlier.variance,
            heaviest=np.maximum(self.heaviest, earlier.heaviest[::-1]),
            limits=self.limits - earlier.limits[::-1],
        )

    def with_datasets(self, slices: Slices, size: np.ndarray, right: np.ndarray) -> Totals:
        """This accuracy with further data sets, which add `size` samples to each of `slices`, `right` of them right."""
        numbers = {name: number for number, name in enumerate(slices.datasets.sizes, slices.of_datasets.start)}
        places = [*range(slices.of_datasets.start), *(numbers[name] for name in self.slices.datasets.sizes)]

        def placed(values: np.ndarray) -> np.ndarray:
            wider = np.zeros((*values.shape[:-1], len(slices)))
            wider[..., places] = values
            return wider

        return Totals(
            slices,
            size=placed(self.size) + size,
            before=np.zeros(len(slices)),
            broken=None,
            delta=placed(self.delta) + right,
            variance=placed(self.variance),
            heaviest=placed(self.heaviest),
            limits=placed(self.limits) + right,
        )


def reach_of(variance: np.ndarray | float, heaviest: np.ndarray, tail: float) -> np.ndarray:
    """How far from the estimate a bound lies that is wrong with probability at most about `tail`.

    If the truth lay d from the estimate, the flips that we missed could all sit on the most thinly drawn samples, of
    weight w, and would add w × d to the variance. So d solves d² = z²(variance + w × d). This is Wilson's bound for an
    even draw, and it stays honest when the draw has seen no flip at all.
    """
    z = ndtri(1 - tail)
    unseen = z**2 * heaviest / 2
    return unseen + np.sqrt(unseen**2 + z**2 * variance)


def change_of(slices: Slices, size: np.ndarray, **columns: np.ndarray) -> Change:
    """Make a `Change` from its fields, counted in samples for each slice. A slice with no sample is left out."""
    present = np.flatnonzero(size)
    shares = zip(*((column[present] / size[present]).tolist() for column in columns.values()))
    rows = {int(s): {**dict(zip(columns, row)), "size": int(size[s])} for s, row in zip(present, shares)}
    datasets = enumerate(slices.datasets.sizes, slices.of_datasets.start)
    per_class = {k: Change(**rows[1 + k]) for k in range(slices.classes) if 1 + k in rows}
    per_dataset = {name: Change(**rows[s]) for s, name in datasets if s in rows}
    return Change(**rows[0], per_class=per_class, per_dataset=per_dataset)
