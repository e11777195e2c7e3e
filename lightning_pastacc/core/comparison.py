"""Comparing a known model with a candidate: exactly, or from a draw that does not grow with the past."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.electorate import Electorate
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.gate import Decision
from lightning_pastacc.core.sampling.carried import Carried, refreshed
from lightning_pastacc.core.sampling.chance import beats_chance
from lightning_pastacc.core.sampling.estimator import Estimator, meets
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.sampling.plan import Goal
from lightning_pastacc.core.sampling.totals import Totals
from lightning_pastacc.core.versions import Versions

FINE = 0.002  # the tolerance up to which two accuracies are subtracted, in place of a paired draw
WORTH_CARRYING = 0.02  # the share of the past from which a probe's results are kept to refresh the guide


class CannotCompare(Exception):
    """The known model has no results that apply, and cannot be run. The message finishes a sentence about it."""


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a comparison found."""

    totals: Totals
    since_guide: Totals  # the change from a model whose accuracy is known; the same, unless the draw was paired
    broken: np.ndarray  # the past's indices of the samples that were seen to break, ascending
    sensible: Callable[[], bool]  # whether one of the two models is known to beat chance
    exact: bool
    to_runner_up: float | None = None


Decide = Callable[[Outcome, int], Decision]


def steering(versions: Versions, model: str, guide: str | None) -> str | None:
    """The model whose full pass can steer a draw under `model`: itself, or a guide that covers the same samples."""
    evaluation = versions[model].evaluation
    if evaluation.full:
        return model
    if guide is None:
        return None
    versions.fill(guide)
    other = versions[guide].evaluation
    return guide if not other.has_gaps and other.kind.classes == evaluation.kind.classes else None


def guide_for(versions: Versions, model: str, measured: Guide) -> Guide:
    """The guide of a draw under `model`: a full pass's `measured` results, with what later probes have kept."""
    version = versions[model]
    return refreshed(measured, version.carried, version.evaluation) if version.carried else measured


class Comparison:
    """The change from the known model `reference` to a candidate.

    If the reference has had a full pass, only the candidate runs: the reference need not exist any more, or have the
    candidate's shape. Otherwise it takes weights that still give the reference's results, and the draw is *paired*:
    earlier results steer it, and each sample runs under both models. For a fine tolerance it is cheaper to estimate
    each model's accuracy once, and subtract.
    """

    def __init__(self, versions: Versions, reference: str, candidate: Candidate, electorate: Electorate) -> None:
        self.versions = versions
        self.reference = reference
        self.candidate = candidate
        self.electorate = electorate
        self.tolerance = versions.process.method.tolerance
        self.paired = not versions[reference].evaluation.full
        if self.paired and not versions.stands_in(reference):
            raise CannotCompare("has had no full pass, and its weights no longer give its results in this model")

    def guide(self, newest: str | None) -> tuple[str, Guide]:
        """(the model that steers a draw, the guide on the samples that vote), given the `newest` with a full pass."""
        model = steering(self.versions, self.reference, newest)
        if model is None:
            self._evaluate_reference()
        model = model or self.reference
        return model, guide_for(self.versions, self.reference, self._voters(model))

    def exact(self) -> Outcome:
        """Compare on every sample, running each model that has had no full pass."""
        whole = self.versions.evaluate(self.candidate).scores
        self._evaluate_reference()
        guide = self._voters(self.reference)
        return _exact(guide, guide.pick(whole))

    def probe(
        self, guide: Guide, shifts: np.ndarray, budget: int, rng: np.random.Generator, decide: Decide
    ) -> tuple[Outcome, Decision]:
        """Estimate from `budget` forward passes, or as many more as the tolerance needs.

        Until `decide` can tell, each further look doubles the passes. Once they would cover half of the samples, all
        are read.
        """
        already_read = self.candidate.evaluated and not self.paired
        is_worth_drawing = (1 + self.paired) * len(guide) > budget and not already_read
        looks = count(1)
        if is_worth_drawing and self.paired and self._subtracts:
            outcome = self._by_accuracies(guide, shifts, budget, rng)
            if (decision := decide(outcome, next(looks))).verdict != "undecided":
                return outcome, decision
        if is_worth_drawing:
            estimator = Estimator(guide, shifts, partial(self._observe, guide), rng, self.paired)
            estimator.start(budget)
            for look in looks:
                if self.tolerance:
                    estimator.narrow(Goal(self.tolerance * len(guide)))
                if len(estimator) == len(guide):
                    break
                outcome = _estimated(estimator)
                decision = decide(outcome, look)
                if decision.verdict != "undecided":
                    self._keep(estimator, outcome.since_guide)
                    return outcome, decision
                if 4 * len(estimator) > len(guide):
                    break
                estimator.refine(estimator.spent, decision.open_slices)
        if guide.indices is None or self.paired or already_read:
            outcome = self.exact()
        else:  # the samples that have no vote can wait for the full pass
            outcome = _exact(guide, self._read(guide, np.arange(len(guide))))
        return outcome, decide(outcome, 1)

    @property
    def _subtracts(self) -> bool:
        return self.tolerance is not None and self.tolerance <= FINE

    def _keep(self, estimator: Estimator, since_guide: Totals) -> None:
        """Leave with the candidate what a draw under it can use, if this one has seen enough to be worth it."""
        if self._subtracts or len(estimator) >= WORTH_CARRYING * len(estimator.guide):
            layout = self.versions.layout
            self.candidate.carry = lambda: Carried.of(estimator.guide, estimator.expected_margins(), layout)
        if self._subtracts:
            self.candidate.accuracy = since_guide.accuracy()

    def _by_accuracies(self, guide: Guide, shifts: np.ndarray, budget: int, rng: np.random.Generator) -> Outcome:
        """The candidate's estimated accuracy, less the reference's.

        That one is estimated again only if the stored one does not serve, so the errors of a line of updates cancel.
        """
        assert self.tolerance
        goal = Goal(self.tolerance * len(guide), shared=True)

        def estimated(margins: Callable[[np.ndarray], np.ndarray], shifts: np.ndarray) -> Estimator:
            estimator = Estimator(guide, shifts, lambda at: (guide.scores.margins[at], margins(at)), rng, paired=False)
            estimator.start(budget)
            estimator.narrow(goal)
            return estimator

        after = self.candidate.accuracy  # from its comparison with another model
        if after is None or after.slices != guide.slices or not meets(after, goal):
            estimator = estimated(lambda positions: self._read(guide, positions).margins, shifts)
            after = estimator.totals().accuracy()
            self._keep(estimator, estimator.totals())
        before = _for_todays_past(self.versions[self.reference].accuracy, guide)
        if before is None or not meets(before, goal):
            before = estimated(partial(self._margins_before, guide), 0 * shifts).totals().accuracy()
        assert self.candidate.evaluation is not None
        broken = _seen_to_break(self.versions[self.reference].evaluation, self.candidate.evaluation, guide)
        return Outcome(after.minus(before), after, broken, partial(_is_sensible, guide, after), exact=False)

    def _evaluate_reference(self) -> None:
        if self.paired:
            self.versions.rerun(self.reference)
            self.paired = False

    def _voters(self, model: str) -> Guide:
        self.versions.fill(model)
        guide = self.electorate.guide(self.versions[model].evaluation)
        if not len(guide):
            raise CannotCompare("has no result on any sample of today's past, and cannot be run on them")
        return guide

    def _observe(self, guide: Guide, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        after = self._read(guide, positions).margins
        return self._margins_before(guide, positions) if self.paired else guide.scores.margins[positions], after

    def _margins_before(self, guide: Guide, positions: np.ndarray) -> np.ndarray:
        return self.versions.results(self.reference, guide.indices_at(positions), "Past: probe").margins

    def _read(self, guide: Guide, positions: np.ndarray) -> Scores:
        indices = guide.indices_at(positions)
        scores = self.versions.read(self.candidate, indices, "Past: probe")
        self.versions.evaluator.require_same(guide.scores[positions], scores, indices)
        return scores


def _exact(guide: Guide, after: Scores) -> Outcome:
    before = guide.scores
    totals = Totals.exact(guide.slices, before, after)
    broken = np.flatnonzero(before.right & ~after.right)
    same_rival = before.rivals[broken] == after.rivals[broken]
    return Outcome(
        totals,
        since_guide=totals,
        broken=guide.indices_at(broken),
        sensible=lambda: guide.beats_chance or beats_chance(after, guide.slices.classes),
        exact=True,
        to_runner_up=float(same_rival.mean()) if len(broken) else None,
    )


def _estimated(estimator: Estimator) -> Outcome:
    guide = estimator.guide
    totals = estimator.totals()
    since_guide = estimator.totals_since_guide() if estimator.paired else totals
    broken = np.sort(estimator.positions[(estimator.before > 0) & (estimator.after <= 0)])
    return Outcome(
        totals, since_guide, guide.indices_at(broken), partial(_is_sensible, guide, since_guide), exact=False
    )


def _is_sensible(guide: Guide, since_guide: Totals) -> bool:
    """No guess does better than the commonest class."""
    assert since_guide.before is not None
    return guide.beats_chance or since_guide.before[0] + since_guide.bounds(0.001)[0, 0] > guide.class_sizes.max()


def _seen_to_break(before: Evaluation, after: Evaluation, guide: Guide) -> np.ndarray:
    """The running indices of the samples with a vote that were read as right under one model, and then as wrong."""
    broken = np.intersect1d(
        before.indices_at(np.flatnonzero(before.scores.right)), after.indices_at(np.flatnonzero(~after.scores.right))
    )
    return broken if guide.indices is None else np.intersect1d(broken, guide.indices)


def _for_todays_past(accuracy: Totals | None, guide: Guide) -> Totals | None:
    """The reference's stored accuracy, with the data sets that have come since, if all their results are its own."""
    if accuracy is None or guide.ages is None or accuracy.slices.classes != guide.slices.classes:
        return None
    sizes = accuracy.slices.datasets.sizes
    added = guide.slices.datasets.indices(guide.sizes.keys() - sizes.keys())
    if not sizes.items() <= guide.sizes.items() or guide.ages[added].any():
        return None
    new = guide.scores[added]
    size, right = (guide.slices.sums(1.0 * flags, new.labels, added) for flags in (np.ones(len(new)), new.right))
    return accuracy.with_datasets(guide.slices, size, right)
