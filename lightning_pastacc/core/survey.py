"""The probe: estimate the change on the whole past from a few samples, chosen where flips are likely."""

from collections.abc import Callable

import numpy as np

from lightning_pastacc.core.cells import Cells
from lightning_pastacc.core.margin_model import Movement, flip_chances
from lightning_pastacc.core.margins import Reading
from lightning_pastacc.core.sampling import allocate, skipping, systematic
from lightning_pastacc.core.tally import Tally

PILOT, MAX_PILOT = 0.15, 1000
# Shares of a stage that are spread evenly, whatever the model says: over the past, the wrong samples, the classes.
EVEN, EVEN_WRONG, EVEN_CLASSES = 0.3, 0.07, 0.1
EVEN_LATER = 0.7  # a gate that is still undecided is mostly waiting to rule out damage to confident samples

Observe = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Survey:
    """The samples read so far, and the estimate that they give.

    A model predicts each sample's flip ŷ. With π the probabilities of the latest draw, the estimate is

        Σ_past ŷ  +  Σ_read earlier (y - ŷ)  +  Σ_latest draw (y - ŷ) / π.

    ŷ and π are fixed before that draw, so its sum has the unread samples' Σ (y - ŷ) as its expectation. The estimate
    is unbiased however poor the model is; a good model only makes it precise.

    `observe` gives the margins of some past samples before and after the update. `paired` says that the baseline is
    older than the update, so that it only guides the draw.
    """

    def __init__(
        self,
        cells: Cells,
        baseline: Reading,
        shifts: np.ndarray,
        observe: Observe,
        rng: np.random.Generator,
        paired: bool,
    ) -> None:
        self.cells, self.baseline, self.shifts, self.observe, self.rng = cells, baseline, shifts, observe, rng
        self.paired = paired
        self.positions = np.empty(0, np.int64)  # in cells.order
        self.cell = np.empty(0, np.int64)
        self.margins = np.empty((2, 0), np.float32)
        self.earlier = 0  # how many of the samples read came before the latest draw

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def indices(self) -> np.ndarray:
        return self.cells.order[self.positions].astype(np.int64)

    def start(self, budget: int) -> None:
        """A pilot near the boundary, to learn how margins moved, and then the main draw."""
        pilot = int(np.clip(PILOT * budget, 1, MAX_PILOT))
        self._draw(allocate(1 / (self.cells.nearer + 0.01), self.cells.size, pilot))
        self._stage(budget - len(self), budget, EVEN)

    def refine(self, budget: int, undecided: np.ndarray) -> None:
        """A further stage. Up to half of it reads whole the smallest `undecided` groups, which settles them."""
        unread = self._unread_in_groups(np.ones(len(self.cells.size)))
        smallest = undecided[unread[undecided].argsort()]
        already = len(self)
        self._read_whole(smallest[unread[smallest].cumsum() <= budget // 2])
        rest = budget - (len(self) - already)
        self._stage(rest, rest, EVEN_LATER)

    def _stage(self, count: int, budget: int, even: float) -> None:
        cells, old = self.cells, self.baseline.margins[self.indices]
        before, after = self.margins
        self.step = Movement.fit(cells, self.shifts, self.cell, after - before)
        self.drift = Movement.fit(cells, 0 * self.shifts, self.cell, before - old) if self.paired else None
        class_sizes = np.bincount(cells.label, cells.size)
        floor = np.maximum(
            even / len(self.baseline), EVEN_CLASSES / np.count_nonzero(class_sizes) / class_sizes[cells.label]
        )
        floor = np.maximum(floor, EVEN_WRONG * ~cells.right / max(1, cells.size[~cells.right].sum()))
        spread = np.sqrt(_variance(*flip_chances(cells, self.step, self.drift)) + 1e-5)
        self._draw(allocate(spread, self._unread(), count, budget * floor))

    def _unread(self) -> np.ndarray:
        return self.cells.size - np.bincount(self.cell, minlength=len(self.cells.size))

    def _draw(self, probabilities: np.ndarray) -> None:
        self.probabilities, self.earlier = probabilities, len(self)
        positions = systematic(probabilities, self._unread(), self.rng)[1]
        self._read(skipping(np.sort(self.positions), positions))

    def _read_whole(self, groups: np.ndarray) -> None:
        if len(groups):
            layout = self.cells.groups
            chosen = np.isin(np.arange(1 + layout.classes + len(layout.sizes)), groups)
            wanted = chosen[layout.of_classes][self.baseline.labels]
            wanted |= chosen[layout.of_datasets].repeat(np.diff(layout.offsets))
            self._read(np.setdiff1d(np.flatnonzero(wanted[self.cells.order]), self.positions))

    def _read(self, positions: np.ndarray) -> None:
        indices = self.cells.order[positions].astype(np.int64)
        ascending = indices.argsort()
        if len(positions):
            self.margins = np.concatenate([self.margins, self.observe(indices[ascending])], axis=1)
        self.positions = np.concatenate([self.positions, positions[ascending]])
        self.cell = self.cells.size.cumsum().searchsorted(self.positions, side="right")

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return self.cells.groups.sums(values, self.cells.label[self.cell], self.indices)

    def _unread_in_groups(self, per_cell: np.ndarray) -> np.ndarray:
        return self.cells.members @ per_cell - self._sums(per_cell[self.cell])

    def tally(self, since_baseline: bool = False) -> Tally:
        """The update's change, or that of all the updates since the baseline."""
        cells = self.cells
        paired = self.paired and not since_baseline
        was, now = self.margins[0] > 0 if paired else cells.right[self.cell], self.margins[1] > 0
        step = self.drift.then(self.step) if self.drift and since_baseline else self.step
        chances = flip_chances(cells, step, self.drift if paired else None)
        can_flip = np.ones((2, len(cells.size))) if paired else np.stack([cells.right, ~cells.right]).astype(float)

        drawn = np.arange(len(self)) >= self.earlier
        weight = np.where(drawn, 1 / self.probabilities[self.cell], 1)
        flips = np.stack([was & ~now, now & ~was]).astype(float)
        residuals = flips - np.stack(chances)[:, self.cell]
        seen = np.stack([self._sums(side) for side in flips])
        unread = np.stack([self._unread_in_groups(side) for side in can_flip])
        estimates = [cells.members @ chance + self._sums(weight * r) for chance, r in zip(chances, residuals)]
        broken, fixed = np.where(unread > 0, estimates, seen)

        others = 1 / self.probabilities - 1
        modelled = others * _variance(*chances)
        modelled = cells.members @ modelled - self._sums(modelled[self.cell] * ~drawn)
        observed = self._sums(weight * (weight - 1) * (residuals[1] - residuals[0]) ** 2)
        heaviest = np.stack([self._largest(others * side * (self._unread() > 0)) for side in can_flip])

        limits = seen[1] - seen[0] + unread * [[-1], [1]]
        delta = (fixed - broken).clip(*limits)
        broken = np.maximum(broken.clip(seen[0], seen[0] + unread[0]), seen[1] - delta)
        size, before = cells.members @ np.ones(len(cells.size)), None if paired else cells.members @ can_flip[0]
        return Tally(cells.groups, size, before, broken, delta, np.maximum(observed, modelled), heaviest, limits)

    def _largest(self, per_cell: np.ndarray) -> np.ndarray:
        """The largest value among each group's cells."""
        members = self.cells.members
        largest = np.maximum.reduceat(np.append(per_cell[members.indices], 0), members.indptr[:-1])
        return largest * (np.diff(members.indptr) > 0)


def _variance(broken: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    return (broken + fixed - (fixed - broken) ** 2).clip(0)
