"""A focus: a fixed random part of the past, to which small paired draws keep.

A draw that is spread over a large past finds every margin stale. One that keeps to the same part reads the samples
near the boundary again and again, so it knows where they lie, and the earlier model has run on them already.
"""

from weakref import WeakKeyDictionary

import numpy as np

from lightning_pastacc.core.data.slices import Layout, Slices
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.sampling.totals import SIDES, Totals

STREAM = 2**31  # so that the lots are not the numbers that a user has drawn the data with

_made: WeakKeyDictionary[Guide, dict[tuple[int, int], Focus]] = WeakKeyDictionary()


class Focus:
    """About `size` of a guide's samples. A larger focus holds a smaller one, and both last as the past grows."""

    def __init__(self, whole: Guide, size: int, seed: int) -> None:
        indices = whole.indices_at(np.arange(len(whole), dtype=np.int32))
        lots = np.random.default_rng([seed, STREAM]).random(indices[-1] + 1, np.float32)
        positions = np.flatnonzero(lots[indices] < size / len(whole))
        counts = np.diff(positions.searchsorted(whole.slices.datasets.offsets))
        slices = Slices(whole.slices.classes, Layout(dict(zip(whole.sizes, counts.tolist()))))
        self.guide = Guide(slices, whole.scores[positions], indices[positions])
        self.slices = whole.slices
        self.size = whole.slices.counts(np.ones(len(whole), bool), whole.scores.labels)
        self.right = whole.slices.counts(whole.scores.right, whole.scores.labels)

    @classmethod
    def of(cls, whole: Guide, size: int, seed: int) -> Focus:
        """As with any guide, it is made before training and found after it."""
        made = _made.setdefault(whole, {})
        if (size, seed) not in made:
            made[size, seed] = cls(whole, size, seed)
        return made[size, seed]

    def change(self, inside: Totals) -> Totals:
        """The change on the whole, from that inside the focus."""
        return self._on_whole(inside, inside.delta, _flips(inside), before=None)

    def since_guide(self, inside: Totals, refreshed: Guide) -> Totals:
        """The change from the whole guide's results, given that from the `refreshed` ones inside the focus."""
        scores = self.guide.scores
        carried = Totals.exact(self.guide.slices, scores, refreshed.scores)
        return self._on_whole(inside, inside.delta + carried.delta, _flips(inside) + _flips(carried), self.right)

    def outside_variance(self, inside: Totals) -> float:
        """What the choice of the focus adds to the overall variance, counted in its own samples."""
        return float(_flips(inside)[0] * (1 - inside.size[0] / self.size[0]))

    def _on_whole(self, inside: Totals, delta: np.ndarray, flips: np.ndarray, before: np.ndarray | None) -> Totals:
        """Each sample of the focus stands for `weight` of its slice. A slice with none may have changed in any way."""
        assert inside.broken is not None
        weight = self.size / inside.size.clip(1)
        limits = inside.limits + delta - inside.delta + (self.size - inside.size) * SIDES
        return Totals(
            self.slices,
            self.size,
            before,
            broken=weight * inside.broken if before is None else None,
            delta=weight * delta,
            variance=weight**2 * inside.variance + weight * (weight - 1) * flips,
            heaviest=np.where(inside.size > 0, weight * (1 + inside.heaviest) - 1, self.size),
            limits=limits,
        )


def _flips(totals: Totals) -> np.ndarray:
    assert totals.broken is not None
    return 2 * totals.broken + totals.delta
