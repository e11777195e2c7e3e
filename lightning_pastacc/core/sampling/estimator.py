"""Estimate the change on the whole past from a few samples, chosen where flips are likely."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lightning_pastacc.core.sampling.design import allocate, skipping, systematic
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.sampling.plan import Goal, Plan
from lightning_pastacc.core.sampling.totals import SIDES, Totals
from lightning_pastacc.core.sampling.working_model import Flips, Movement, flip_chances

PILOT = 0.1  # of the budget
MAX_PILOT = 1000
# A random subsample's error over ours, which is not given up for a narrower interval. Ours is overstated by a sixth.
LEAD = 2.6
PAIRED_LEAD = 1.5
# The least shares of a stage that are spread evenly, whatever the working model says:
EVEN = 0.3  # over all the samples
EVEN_CLASSES = 0.1  # over the classes
EVEN_LATER = 0.7  # a gate that is still undecided is mostly waiting to rule out damage to confident samples

type Observe = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Estimator:
    """The samples read so far, and the estimate that they give.

    A working model predicts each sample's flip ŷ. With π the probabilities of the latest draw, the estimate is

        Σ_past ŷ  +  Σ_read earlier (y - ŷ)  +  Σ_latest draw (y - ŷ) / π.

    ŷ and π are fixed before that draw, so its sum has the unread samples' Σ (y - ŷ) as its expectation. The estimate
    is unbiased however poor the working model is; a good one only makes it precise.

    `observe` gives the margins before and after the update at some of the guide's positions. `paired` says that the
    guide's results are *stale*, but for those of age 0. They then only steer the draw, and both models must run.
    """

    def __init__(
        self, guide: Guide, shifts: np.ndarray, observe: Observe, rng: np.random.Generator, paired: bool
    ) -> None:
        self.guide = guide
        self.strata = strata = guide.stale_strata if paired and guide.ages is None else guide.strata
        self.shifts = shifts
        self.observe = observe
        self.rng = rng
        self.paired = paired
        stale = paired & (strata.age > 0)
        self.passes = 1 + stale
        self.possible = Flips(1.0 * (strata.right | stale), 1.0 * (~strata.right | stale))
        # For each sample read:
        self.places = np.empty(0, np.int64)  # in strata.order
        self.stratum = np.empty(0, np.int64)
        self.before = np.empty(0, np.float32)
        self.after = np.empty(0, np.float32)
        self.earlier = 0  # how many of them came before the latest draw

    def __len__(self) -> int:
        return len(self.places)

    @property
    def spent(self) -> int:
        """The forward passes that the samples read take."""
        return int(self.passes[self.stratum].sum())

    @property
    def positions(self) -> np.ndarray:
        """Those of the samples read, in the guide."""
        return self.strata.order[self.places].astype(np.int64)

    def start(self, budget: int) -> None:
        """Read a pilot near the boundary, to learn how margins moved, and then the main draw."""
        pilot = int(np.clip(PILOT * budget, 3, MAX_PILOT))
        self._draw(allocate(1 / (self.strata.nearer + 0.01), self.strata.size * self.passes, pilot))
        self._stage(budget - self.spent - 2 * self.paired, EVEN)  # rounding can add two passes to a paired draw

    def refine(self, budget: int, undecided: np.ndarray) -> None:
        """Read a further stage. Up to half of it reads whole the smallest `undecided` slices, which settles them."""
        unread = self._unread_in_slices(1.0 * self.passes)
        smallest = undecided[unread[undecided].argsort()]
        already = self.spent
        self._read_whole(smallest[unread[smallest].cumsum() <= budget // 2])
        self._stage(budget - (self.spent - already), EVEN_LATER)

    def narrow(self, goal: Goal) -> None:
        """Read on until the overall estimate meets a goal.

        The draw is sized beforehand, so that stopping depends little on what it finds. If it falls short it is
        extended, under the same working model.
        """
        if meets(self.totals(), goal):
            return
        plan = self._plan()
        cost = plan.cost(plan.for_goal(goal, self._floor(self.spent, 0)))
        # The samples that are most in doubt will be read in any case, so they improve the working model first.
        self._draw(allocate((plan.variance + 1e-6) ** 1.5, plan.unread * plan.passes, 1 + int(PILOT * cost)))
        plan = self._plan()
        self._draw(plan.for_goal(goal, self._floor(cost, 0)))
        while not meets(totals := self.totals(), goal):
            surprise = max(0, totals.variance[0] - plan.precision(self.probabilities)[0])
            unseen = ((1 / self.probabilities - 1) * plan.unread).sum()
            plan = replace(plan, variance=plan.variance + surprise / unseen)
            self._extend(plan.for_goal(goal, 1.02 * self.probabilities))

    def totals(self) -> Totals:
        """Estimate the update's change."""
        if not self.paired:
            return self.totals_since_guide()
        return self._totals(self.before > 0, flip_chances(self.strata, self.update, self.drift), self.possible, None)

    def totals_since_guide(self) -> Totals:
        """Estimate the change from the guide's results, stale or not, to the updated model's."""
        strata = self.strata
        chances = flip_chances(strata, self._since_guide(), None)
        possible = Flips(strata.right.astype(float), (~strata.right).astype(float))
        return self._totals(strata.right[self.stratum], chances, possible, right=strata.members @ possible.broken)

    def seen_to_break(self) -> np.ndarray:
        """The running indices of the samples read that broke, ascending."""
        return self.guide.indices_at(np.sort(self.positions[(self.before > 0) & (self.after <= 0)]))

    def expected_margins(self) -> np.ndarray:
        """The guide's margins, each moved as its stratum is thought to have. This takes time in the past's size."""
        margins = self.guide.scores.margins.copy()
        margins[self.strata.order] += self._since_guide().centre.astype(np.float32).repeat(self.strata.size)
        return margins

    def _since_guide(self) -> Movement:
        return self.drift.then(self.update) if self.drift else self.update

    def _totals(self, was: np.ndarray, chances: Flips, possible: Flips, right: np.ndarray | None) -> Totals:
        """`was` says which of the samples read had been right. `possible` is 1 for a stratum that can flip that way."""
        members = self.strata.members
        now = self.after > 0
        drawn = np.arange(len(self)) >= self.earlier
        weight = np.where(drawn, 1 / self.probabilities[self.stratum], 1)

        flips = Flips((was & ~now).astype(float), (now & ~was).astype(float))
        residuals = Flips(*(flip - chance[self.stratum] for flip, chance in zip(flips, chances)))
        seen = Flips(*map(self._sums, flips))
        unread = Flips(*map(self._unread_in_slices, possible))
        estimates = [members @ chance + self._sums(weight * residual) for chance, residual in zip(chances, residuals)]
        broken, fixed = np.where(np.stack(unread) > 0, estimates, seen)

        others = 1 / self.probabilities - 1  # how many unread samples a drawn one stands for
        modelled = others * chances.variance
        modelled = members @ modelled - self._sums(modelled[self.stratum] * ~drawn)
        observed = self._sums(weight * (weight - 1) * (residuals.fixed - residuals.broken) ** 2)

        # Unread samples that broke make the low side, and those that were fixed the high side.
        heaviest = np.stack([self._largest(others * way * (self._unread() > 0)) for way in possible])
        limits = seen.fixed - seen.broken + np.stack(unread) * SIDES
        delta = (fixed - broken).clip(*limits)
        broken = np.maximum(broken.clip(seen.broken, seen.broken + unread.broken), seen.fixed - delta)
        size = members @ np.ones(len(self.strata))
        return Totals(self.guide.slices, size, right, broken, delta, np.maximum(observed, modelled), heaviest, limits)

    def _stage(self, budget: int, even: float) -> None:
        plan = self._plan()
        chances = flip_chances(self.strata, self.update, self.drift)
        flips = self.strata.size @ (chances.broken + chances.fixed)
        if_even = flips * (len(self.guide) / (self.spent + budget) - 1)  # the variance of a random subsample
        lead = PAIRED_LEAD if self.paired else LEAD
        self._draw(plan.for_budget(budget, self._floor(budget, even), if_even / lead**2))

    def _plan(self) -> Plan:
        """Fit the working model to what has been read, for the next draw."""
        strata = self.strata
        self.update = Movement.fit(strata, self.shifts, self.stratum, self.after - self.before)
        drifted = self.before - self.guide.scores.margins[self.positions]
        self.drift = Movement.of_stale(strata, self.stratum, drifted, self.update) if self.paired else None
        variance = flip_chances(strata, self.update, self.drift).variance
        return Plan(self._unread(), self.passes, variance, np.stack(self.possible))

    def _floor(self, budget: float, even: float) -> np.ndarray:
        """The probabilities that spread a share `even` of the budget over the samples, and some over the classes."""
        strata = self.strata
        by_class = np.bincount(strata.label, strata.size * self.passes)
        over_classes = EVEN_CLASSES / np.count_nonzero(by_class) / by_class[strata.label]
        return budget * np.maximum(even / by_class.sum(), over_classes)

    def _unread(self) -> np.ndarray:
        return self.strata.size - np.bincount(self.stratum, minlength=len(self.strata))

    def _draw(self, probabilities: np.ndarray) -> None:
        self.probabilities = probabilities
        self.earlier = len(self)
        self._read_some(probabilities)

    def _extend(self, probabilities: np.ndarray) -> None:
        """Add to the latest draw, so that it has these higher probabilities."""
        further = (probabilities - self.probabilities) / (1 - self.probabilities).clip(1e-12)
        self.probabilities = probabilities
        self._read_some(further)

    def _read_some(self, probabilities: np.ndarray) -> None:
        among_unread = systematic(probabilities, self._unread(), self.rng)[1]
        self._read(skipping(np.sort(self.places), among_unread))

    def _read_whole(self, slices: np.ndarray) -> None:
        if len(slices):
            wanted = self.guide.slices.union(slices, self.guide.scores.labels)
            self._read(np.setdiff1d(np.flatnonzero(wanted[self.strata.order]), self.places))

    def _read(self, places: np.ndarray) -> None:
        if not len(places):
            return
        positions = self.strata.order[places].astype(np.int64)
        ascending = positions.argsort()
        before, after = self.observe(positions[ascending])
        self.before = np.concatenate([self.before, before])
        self.after = np.concatenate([self.after, after])
        self.places = np.concatenate([self.places, places[ascending]])
        self.stratum = self.strata.size.cumsum().searchsorted(self.places, side="right")

    def _sums(self, values: np.ndarray) -> np.ndarray:
        """Add up, in each slice, one value for each sample read."""
        return self.guide.slices.sums(values, self.strata.label[self.stratum], self.positions)

    def _unread_in_slices(self, per_stratum: np.ndarray) -> np.ndarray:
        return self.strata.members @ per_stratum - self._sums(per_stratum[self.stratum])

    def _largest(self, per_stratum: np.ndarray) -> np.ndarray:
        """The largest value among each slice's strata."""
        members = self.strata.members
        largest = np.maximum.reduceat(np.append(per_stratum[members.indices], 0), members.indptr[:-1])
        return largest * (np.diff(members.indptr) > 0)


def meets(totals: Totals, goal: Goal) -> bool:
    return goal.excess(totals.variance[0], totals.heaviest[:, 0]) <= 1 or not totals.heaviest[:, 0].any()
