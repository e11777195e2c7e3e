"""Keeping the guide fresh between full passes: each sample's latest margin, moved on with the samples like it."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from lightning_pastacc.core.data.slices import Layout
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.scores import MAX_MARGIN, Scores
from lightning_pastacc.core.sampling.guide import Guide

OLDEST = 255


@dataclass(frozen=True, eq=False)
class Carried:
    """What a model's results are thought to be, for every sample of `layout`. It only steers draws."""

    layout: Layout
    margins: np.ndarray
    rivals: np.ndarray
    ages: np.ndarray  # updates since the sample was read, 1 or more; 0 where nothing is carried

    @classmethod
    def of(cls, guide: Guide, margins: np.ndarray, layout: Layout) -> "Carried":
        """From the `margins` that an update is thought to have given the guide's samples."""
        carried = cls(layout, *(np.zeros(layout.total, dtype) for dtype in (np.float32, np.int32, np.uint8)))
        where = slice(None) if guide.indices is None else guide.indices
        carried.margins[where] = margins.clip(-MAX_MARGIN, MAX_MARGIN)
        carried.rivals[where] = guide.scores.rivals
        carried.ages[where] = 1 if guide.ages is None else guide.ages.clip(max=OLDEST - 1) + 1
        return carried

    def in_layout(self, layout: Layout) -> "Carried":
        """The same for today's data sets, each of which keeps its first rows."""
        if layout == self.layout:
            return self
        columns = self.margins, self.rivals, self.ages
        moved = [np.zeros(layout.total, column.dtype) for column in columns]
        for name in layout.sizes.keys() & self.layout.sizes.keys():
            rows = min(layout.sizes[name], self.layout.sizes[name])
            for new, old in zip(moved, columns):
                new[layout.spans[name]][:rows] = old[self.layout.spans[name]][:rows]
        return Carried(layout, *moved)


# As with any guide, it is made before training and found here after it.
_made: WeakKeyDictionary[Evaluation, Guide] = WeakKeyDictionary()


def refreshed(measured: Guide, carried: Carried, own: Evaluation) -> Guide:
    """The guide for a model with no full pass: its `own` results, else the `carried`, else the `measured` ones."""
    if own not in _made or _made[own].measured is not measured:
        _made[own] = _overlaid(measured, carried.in_layout(own.layout), own)
    return _made[own]


def _overlaid(measured: Guide, carried: Carried, own: Evaluation) -> Guide:
    where = slice(None) if measured.indices is None else measured.indices
    known = carried.ages[where] > 0
    margins = np.where(known, carried.margins[where], measured.scores.margins)
    rivals = np.where(known, carried.rivals[where], measured.scores.rivals)
    ages = np.where(known, carried.ages[where], np.uint8(OLDEST))

    read = own.indices_at(np.arange(len(own)))
    votes = np.ones(len(own), bool) if measured.indices is None else np.isin(read, measured.indices)
    positions = read[votes] if measured.indices is None else measured.indices.searchsorted(read[votes])
    margins[positions] = own.scores.margins[votes]
    rivals[positions] = own.scores.rivals[votes]
    ages[positions] = 0
    scores = Scores(measured.scores.labels, margins, rivals, measured.scores.digests)
    return Guide(measured.slices, scores, measured.indices, ages, measured)
