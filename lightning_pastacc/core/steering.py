"""What steers a draw under a known model, and which kind of draw serves it best."""

from dataclasses import dataclass

from lightning_pastacc.core.sampling.carried import refreshed
from lightning_pastacc.core.sampling.focus import Focus
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.versions import Versions

FINE = 0.002  # the tolerance up to which accuracies are subtracted, in place of a paired draw
FOCUS_A_PASS = 5  # samples in the focus, for each forward pass of the budget
FOCUS_FLIPS = 0.5  # over the tolerance squared, the size of a focus that meets it while up to 8% flip
MAX_FOCUS = 0.4  # of the past; a larger one gains nothing


def steering_model(versions: Versions, model: str, guide: str | None) -> str | None:
    """The model whose full pass can steer a draw under `model`: itself, or a guide that covers the same samples."""
    evaluation = versions[model].evaluation
    if evaluation.full:
        return model
    if guide is None:
        return None
    versions.fill(guide)
    other = versions[guide].evaluation
    return guide if not other.has_gaps and other.kind.classes == evaluation.kind.classes else None


@dataclass(frozen=True)
class Steering:
    """The guides for draws of `budget` forward passes under the model `reference`, from a full pass's `measured`."""

    versions: Versions
    reference: str
    measured: Guide
    budget: int

    @property
    def paired(self) -> bool:
        """Whether the reference has had no full pass, so that it may have to run too."""
        return not self.versions[self.reference].evaluation.full

    @property
    def subtracts(self) -> bool:
        """Whether the tolerance is so fine that it is cheaper to estimate each model's accuracy once."""
        tolerance = self.versions.process.method.tolerance
        return tolerance is not None and tolerance <= FINE

    @property
    def focus(self) -> Focus | None:
        """The part of the past that the first look keeps to, if that gains."""
        process = self.versions.process
        tolerance = process.method.tolerance
        size = max(FOCUS_A_PASS * self.budget, int(FOCUS_FLIPS / tolerance**2) if tolerance else 0)
        gains = self.paired and not self.subtracts and size <= MAX_FOCUS * len(self.measured)
        return Focus.of(self.measured, size, process.seed) if gains else None

    @property
    def whole(self) -> Guide:
        return self.refreshed(self.measured)

    def refreshed(self, measured: Guide) -> Guide:
        """A full pass's results, with what later probes have kept."""
        version = self.versions[self.reference]
        return refreshed(measured, version.carried, version.evaluation) if version.carried else measured

    def make_ready(self, gated: bool) -> None:
        """Sort the samples into strata now, which takes time in the past's size."""
        if focus := self.focus:
            _ = self.refreshed(focus.guide).strata
        if gated or not focus:
            _ = self.whole.strata, gated and self.measured.beats_chance
