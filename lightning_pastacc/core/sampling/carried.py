"""Keeping a guide fresh between full passes: each sample's latest margin, moved on with the samples like it."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from lightning_pastacc.core.data.slices import Layout
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.scores import MAX_MARGIN
from lightning_pastacc.core.sampling.guide import Guide

OLDEST = 255  # updates


@dataclass(frozen=True, eq=False)
class Carried:
    """What a model's results are thought to be, on the samples at `indices` in `layout`. It only steers draws."""

    layout: Layout
    indices: np.ndarray | None  # `None` for every sample
    margins: np.ndarray
    rivals: np.ndarray
    ages: np.ndarray  # updates since each sample was read

    @classmethod
    def of(cls, guide: Guide, margins: np.ndarray, layout: Layout) -> Carried:
        """From the `margins` that an update is thought to have given the guide's samples."""
        ages = np.zeros(len(guide), np.uint8) if guide.ages is None else guide.ages.clip(max=OLDEST - 1)
        return cls(layout, guide.indices, margins.clip(-MAX_MARGIN, MAX_MARGIN), guide.scores.rivals, ages + 1)

    def indices_in(self, layout: Layout) -> np.ndarray:
        """Where its samples lie today, if each data set has kept its rows. One that has gone gets -1."""
        indices = self.layout.indices() if self.indices is None else self.indices
        if layout == self.layout:
            return indices
        dataset = self.layout.dataset_of(indices)
        rows = indices - self.layout.offsets[dataset]
        sizes = np.array([layout.sizes.get(name, 0) for name in self.layout.sizes])
        starts = np.array([layout.spans.get(name, slice(0, 0)).start for name in self.layout.sizes])
        return np.where(rows < sizes[dataset], starts[dataset] + rows, -1)


# As with any guide, these are made before training and found here after it.
_made: WeakKeyDictionary[Evaluation, dict[Guide, Guide]] = WeakKeyDictionary()


def refreshed(measured: Guide, carried: Carried, own: Evaluation) -> Guide:
    """The guide for a model with no full pass: its `own` results, else the `carried`, else the `measured` ones."""
    made = _made.setdefault(own, {})
    if measured not in made:
        made[measured] = _overlaid(measured, carried, own)
    return made[measured]


def _overlaid(measured: Guide, carried: Carried, own: Evaluation) -> Guide:
    margins = measured.scores.margins.copy()
    rivals = measured.scores.rivals.copy()
    ages = np.full(len(measured), OLDEST, np.uint8)

    found, positions = measured.find(carried.indices_in(own.layout))
    margins[positions] = carried.margins[found]
    rivals[positions] = carried.rivals[found]
    ages[positions] = carried.ages[found]

    found, positions = measured.find(own.indices_at(np.arange(len(own))))
    margins[positions] = own.scores.margins[found]
    rivals[positions] = own.scores.rivals[found]
    ages[positions] = 0
    return replace(measured, scores=replace(measured.scores, margins=margins, rivals=rivals), ages=ages)
