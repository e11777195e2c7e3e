"""Comparing a known model with a candidate: exactly, or from a draw that does not grow with the past."""

import numpy as np

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.electorate import Electorate
from lightning_pastacc.core.gate import Decision
from lightning_pastacc.core.outcome import Outcome
from lightning_pastacc.core.probing import Decide, Probing
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.steering import Steering, steering_model
from lightning_pastacc.core.versions import Versions


class CannotCompare(Exception):
    """The known model has no results that apply, and cannot be run. The message finishes a sentence about it."""


class Comparison:
    """The change from the known model `reference` to a candidate.

    If the reference has had a full pass, only the candidate runs: the reference need not exist any more, or have the
    candidate's shape. Otherwise the draw is *paired*. Earlier results steer it, and samples may have to run under both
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
        model = steering_model(self.versions, self.reference, newest)
        if model is None:
            self._evaluate_reference()
        model = model or self.reference
        return model, self._voters(model)

    def exact(self) -> Outcome:
        """Compare on every sample, running each model that has had no full pass."""
        whole = self.versions.evaluate(self.candidate).scores
        self._evaluate_reference()
        guide = self._voters(self.reference)
        return Outcome.counted(guide, guide.pick(whole))

    def probe(
        self, guide: Guide, shifts: np.ndarray, budget: int, rng: np.random.Generator, decide: Decide
    ) -> tuple[Outcome, Decision]:
        """Estimate from `budget` forward passes, or from as many more as the tolerance and `decide` need."""
        probing = Probing(Steering(self.versions, self.reference, guide, budget), self.candidate, shifts, rng)
        already_read = self.candidate.evaluated and not self.paired
        is_worth_drawing = (1 + self.paired) * len(guide) > budget and not already_read
        if is_worth_drawing and (decided := probing.until_decided(decide)):
            return decided
        if guide.indices is None or self.paired or already_read:
            outcome = self.exact()
        else:  # the samples that have no vote can wait for the full pass
            outcome = Outcome.counted(guide, probing.read(guide, np.arange(len(guide))))
        return outcome, decide(outcome, 1)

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
