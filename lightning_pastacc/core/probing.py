"""Estimating the change from a known model to a candidate, by ever larger draws."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.gate import Decision
from lightning_pastacc.core.outcome import Outcome
from lightning_pastacc.core.sampling.carried import Carried
from lightning_pastacc.core.sampling.estimator import Estimator, meets
from lightning_pastacc.core.sampling.focus import Focus
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.sampling.plan import Goal
from lightning_pastacc.core.sampling.totals import Totals
from lightning_pastacc.core.steering import Steering

WORTH_CARRYING = 0.02  # the share of its guide from which a draw's results are kept to refresh it

type Decide = Callable[[Outcome, int], Decision]


@dataclass
class Probing:
    """One comparison's draws. `shifts` are the changes of margin that EF implies for each class."""

    steering: Steering
    candidate: Candidate
    shifts: np.ndarray
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.versions = self.steering.versions
        self.measured = self.steering.measured
        self.tolerance = self.versions.process.method.tolerance

    def until_decided(self, decide: Decide) -> tuple[Outcome, Decision] | None:
        """Each look after the first doubles the forward passes. `None` once it is better to read every sample."""
        steering = self.steering
        looks = count(1)
        if outcome := self._cheap_first_look():
            decision = decide(outcome, next(looks))
            if decision.verdict != "undecided":
                return outcome, decision
        guide = steering.whole
        estimator = self._started(guide)
        for look in looks:
            if self.tolerance:
                estimator.narrow(Goal(self.tolerance * len(guide)))
            if len(estimator) == len(guide):
                break
            totals = estimator.totals()
            since_guide = estimator.totals_since_guide() if steering.paired else totals
            outcome = Outcome.estimated(self.measured, totals, since_guide, estimator.seen_to_break())
            decision = decide(outcome, look)
            if decision.verdict != "undecided":
                self._keep(estimator, since_guide)
                return outcome, decision
            if 4 * len(estimator) > len(guide):
                break
            estimator.refine(estimator.spent, decision.open_slices)
        return None

    def read(self, guide: Guide, positions: np.ndarray) -> Scores:
        """The candidate's results on some of a guide's samples."""
        indices = guide.indices_at(positions)
        scores = self.versions.passes.read(self.candidate, indices, "Past: probe")
        self.versions.evaluator.require_same(guide.scores[positions], scores, indices)
        return scores

    def _cheap_first_look(self) -> Outcome | None:
        """Without a full pass under the reference, a look that spares most of the passes under it."""
        if self.steering.paired and self.steering.subtracts:
            return self._by_accuracies()
        focus = self.steering.focus
        return self._in_focus(focus) if focus else None

    def _in_focus(self, focus: Focus) -> Outcome | None:
        """A paired draw inside the focus, unless too many samples flip for that to meet the tolerance."""
        guide = self.steering.refreshed(focus.guide)
        estimator = self._started(guide)
        if self.tolerance:
            further_variance = 1.3 * focus.outside_variance(estimator.totals())  # which is only roughly known yet
            goal = Goal(0.98 * self.tolerance * len(guide), further_variance)
            if goal.is_within_reach:
                estimator.narrow(goal)
        totals = focus.change(estimator.totals())
        if self.tolerance and not meets(totals, Goal(self.tolerance * len(self.measured))):
            return None
        since_guide = focus.since_guide(estimator.totals_since_guide(), guide)
        self._keep(estimator, since_guide)
        return Outcome.estimated(self.measured, totals, since_guide, estimator.seen_to_break())

    def _by_accuracies(self) -> Outcome:
        """The candidate's estimated accuracy, less the reference's.

        That one is estimated again only if the stored one does not serve, so the errors of a line of updates cancel.
        """
        assert self.tolerance
        guide = self.steering.whole
        goal = Goal(self.tolerance * len(guide), shared=True)

        def narrowed(margins: Callable[[np.ndarray], np.ndarray], shifts: np.ndarray) -> Estimator:
            estimator = Estimator(guide, shifts, lambda at: (guide.scores.margins[at], margins(at)), self.rng, False)
            estimator.start(self.steering.budget)
            estimator.narrow(goal)
            return estimator

        after = self.candidate.accuracy  # from its comparison with another model
        if after is None or after.slices != guide.slices or not meets(after, goal):
            estimator = narrowed(lambda positions: self.read(guide, positions).margins, self.shifts)
            totals = estimator.totals()
            after = totals.accuracy()
            self._keep(estimator, totals)
        before = self._stored_accuracy(guide)
        if before is None or not meets(before, goal):
            before = narrowed(partial(self._margins_before, guide), 0 * self.shifts).totals().accuracy()
        return Outcome.estimated(self.measured, after.minus(before), after, self._seen_to_break(guide))

    def _stored_accuracy(self, guide: Guide) -> Totals | None:
        """The reference's accuracy, with the data sets that have come since, if it has run on all of those."""
        accuracy = self.versions[self.steering.reference].accuracy
        if accuracy is None or guide.ages is None or accuracy.slices.classes != guide.slices.classes:
            return None
        sizes = accuracy.slices.datasets.sizes
        added = guide.slices.datasets.indices(guide.sizes.keys() - sizes.keys())
        if not sizes.items() <= guide.sizes.items() or guide.ages[added].any():
            return None
        new = guide.scores[added]
        size = guide.slices.sums(np.ones(len(new)), new.labels, added)
        return accuracy.with_datasets(guide.slices, size, guide.slices.sums(1.0 * new.right, new.labels, added))

    def _seen_to_break(self, guide: Guide) -> np.ndarray:
        """The samples with a vote that were read as right under the reference, and as wrong under the candidate."""
        before = self.versions[self.steering.reference].evaluation
        after = self.candidate.evaluation
        assert after is not None
        was_right = before.indices_at(np.flatnonzero(before.scores.right))
        broken = np.intersect1d(was_right, after.indices_at(np.flatnonzero(~after.scores.right)))
        return broken[guide.find(broken)[0]]

    def _started(self, guide: Guide) -> Estimator:
        estimator = Estimator(guide, self.shifts, partial(self._observe, guide), self.rng, self.steering.paired)
        estimator.start(self.steering.budget)
        return estimator

    def _observe(self, guide: Guide, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        after = self.read(guide, positions).margins
        before = self._margins_before(guide, positions) if self.steering.paired else guide.scores.margins[positions]
        return before, after

    def _margins_before(self, guide: Guide, positions: np.ndarray) -> np.ndarray:
        return self.versions.results(self.steering.reference, guide.indices_at(positions), "Past: probe").margins

    def _keep(self, estimator: Estimator, since_guide: Totals) -> None:
        """Leave with the candidate what a later draw under it can use, if this one has seen enough to be worth it."""
        guide = estimator.guide
        layout = self.versions.layout
        if self.steering.subtracts or len(estimator) >= WORTH_CARRYING * len(guide):
            self.candidate.carry = lambda: Carried.of(guide, estimator.expected_margins(), layout)
        if self.steering.subtracts:
            self.candidate.accuracy = since_guide.accuracy()
