"""Comparing a known model with a candidate: exactly, or from a draw that does not grow with the past."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.gate import Decision
from lightning_pastacc.core.sampling.chance import beats_chance
from lightning_pastacc.core.sampling.estimator import Estimator
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.sampling.totals import Totals
from lightning_pastacc.core.versions import Candidate, Versions


class CannotCompare(Exception):
    """The known model has no results that apply, and cannot be run. The message finishes a sentence about it."""


@dataclass(frozen=True)
class Electorate:
    """Which samples have a vote.

    A new data set with a class that the model lacks has none: a gain there would hide a loss on the old classes. In a
    data set that has had a vote before, only the samples of such a class are left out.
    """

    joined: Collection[str]  # the data sets that have had a vote before
    classes: int | None = None  # of the adopted model, which sets the rule for others too
    only: Collection[str] | None = None  # the data sets that the past held at the update

    def names(self, evaluation: Evaluation) -> list[str]:
        classes = self._classes(evaluation)
        scorable = (name for name, label in evaluation.highest_labels.items() if label < classes or name in self.joined)
        return [name for name in scorable if self.only is None or name in self.only]

    def guide(self, evaluation: Evaluation) -> Guide:
        return Guide.of(evaluation, self.names(evaluation), self._classes(evaluation))

    def _classes(self, evaluation: Evaluation) -> int:
        return min(evaluation.kind.classes, self.classes or evaluation.kind.classes)


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a comparison found."""

    totals: Totals
    since_guide: Totals  # the change from a model whose accuracy is known; the same, unless the draw was paired
    broken: np.ndarray  # the past's indices of the samples that were seen to break, ascending
    sensible: Callable[[], bool]  # whether one of the two models is known to beat chance
    exact: bool
    samples: int = 0  # forward passes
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


class Comparison:
    """The change from the known model `reference` to a candidate.

    If the reference has had a full pass, only the candidate runs: the reference need not exist any more, or have the
    candidate's shape. Otherwise the draw is *paired*. The newest full pass steers it, and each sample runs under both
    models, which takes weights that still give the reference's results.
    """

    def __init__(self, versions: Versions, reference: str, candidate: Candidate, electorate: Electorate) -> None:
        self.versions = versions
        self.reference = reference
        self.candidate = candidate
        self.electorate = electorate
        self.paired = not versions[reference].evaluation.full
        if self.paired and not versions.stands_in(reference):
            raise CannotCompare("has had no full pass, and its weights no longer give its results in this model")

    def guide(self, newest: str | None) -> tuple[str, Guide]:
        """(the model that steers a draw, its results on the samples that vote), given the `newest` with a full pass."""
        model = steering(self.versions, self.reference, newest)
        if model is None:
            self._evaluate_reference()
        model = model or self.reference
        return model, self._voters(model)

    def exact(self) -> Outcome:
        """Compare on every sample, running each model that has had no full pass."""
        passes = self.paired + (not self.candidate.evaluated)
        whole = self.versions.evaluate(self.candidate).scores
        self._evaluate_reference()
        guide = self._voters(self.reference)
        return replace(_exact(guide, guide.pick(whole)), samples=passes * len(whole))

    def probe(
        self, guide: Guide, shifts: np.ndarray, budget: int, rng: np.random.Generator, decide: Decide
    ) -> tuple[Outcome, Decision]:
        """Estimate from `budget` forward passes. Until `decide` can tell, each further look doubles the samples read.

        Once that would be half of them, all are read.
        """
        passes = 1 + self.paired
        spent = 0
        already_read = self.candidate.evaluated and not self.paired
        if passes * len(guide) > budget and not already_read:
            estimator = Estimator(guide, shifts, lambda positions: self._observe(guide, positions), rng, self.paired)
            estimator.start(budget // passes)
            for look in count(1):
                spent = passes * len(estimator)
                outcome = _estimated(estimator, spent)
                decision = decide(outcome, look)
                if decision.verdict != "undecided":
                    return outcome, decision
                if 4 * len(estimator) > len(guide):
                    break
                estimator.refine(len(estimator), decision.open_slices)
        if guide.indices is None or self.paired or already_read:
            outcome = self.exact()
        else:  # the samples that have no vote can wait for the full pass
            outcome = replace(_exact(guide, self._read(guide, np.arange(len(guide)))), samples=len(guide))
        return replace(outcome, samples=spent + outcome.samples), decide(outcome, 1)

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
        if not self.paired:
            return guide.scores.margins[positions], after
        reference = self.versions[self.reference]
        assert reference.weights
        indices = guide.indices_at(positions)
        before = self.versions.evaluator.read(reference.weights, reference.evaluation.kind, indices, "Past: probe")
        return before.margins, after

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


def _estimated(estimator: Estimator, samples: int) -> Outcome:
    guide = estimator.guide
    totals = estimator.totals()
    since_guide = estimator.totals_since_guide() if estimator.paired else totals
    broken = np.sort(estimator.positions[(estimator.before > 0) & (estimator.after <= 0)])

    def sensible() -> bool:
        """No guess does better than the commonest class."""
        assert since_guide.before is not None
        return guide.beats_chance or since_guide.before[0] + since_guide.bounds(0.001)[0, 0] > guide.class_sizes.max()

    return Outcome(totals, since_guide, guide.indices_at(broken), sensible, exact=False, samples=samples)
