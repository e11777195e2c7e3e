"""The three methods that users choose from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.evaluation.metrics import rivals_of
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.methods.calibration import Calibration
from lightning_pastacc.core.methods.effect import Effect
from lightning_pastacc.core.methods.method import BUDGET, MAX_BYTES, Calibrations, Draw, Method
from lightning_pastacc.core.methods.rerun import Rerun
from lightning_pastacc.core.methods.scope import Scope
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.results import Change
from lightning_pastacc.core.sampling.guide import Guide


@dataclass(frozen=True)
class Probe(Method):
    """Runs the new model on a few past samples, chosen where flips are likely. It is unbiased, and needs no history.

    Args:
        budget: How many forward passes an estimate takes. A gate that cannot tell yet takes more.
        draws: Take GradSum over all that trains, on this many samples near the boundary, whatever that costs. By
            default it covers all that trains only where that is cheap, and otherwise the last layer.
        max_bytes: Above this size, GradSum over all that trains is kept as a sketch.
        tolerance: Read on past the budget until the overall interval's half-width is at most this fraction. 0.0005 is
            0.05 points.

    Example:
        >>> Probe(budget=500).name
        'probe'
    """

    budget: int = BUDGET
    draws: int | None = None
    max_bytes: int = MAX_BYTES
    tolerance: float | None = None
    name: ClassVar[str] = "probe"


class WeightsOnly(Method):
    """Forecasts the change from EF, by a regression on the last `window` verified updates."""

    probes: ClassVar[bool] = False
    window: int

    def forecast(self, calibrations: Calibrations, guide: Guide, effect: Effect) -> tuple[Change | None, str]:
        return self._own(calibrations).forecast(guide, effect)

    def learn(
        self,
        calibrations: Calibrations,
        guide: Guide,
        effect: Effect,
        after: Scores,
        ends: tuple[Weights | None, Weights],
    ) -> Calibrations:
        return calibrations | {self.name: self._own(calibrations).with_update(guide, effect, after, ends, self.window)}

    def refit(self, calibrations: Calibrations, guide: Guide, rerun: Callable[[], Rerun | None]) -> Calibrations:
        calibration = self._own(calibrations).on_past(guide, rerun)
        _ = calibration.regression, calibration.reach  # cached now, so that the estimate does not wait for them
        return calibrations | {self.name: calibration}

    def _own(self, calibrations: Calibrations) -> Calibration:
        return calibrations.get(self.name) or Calibration(paper=self.ef_kind == "paper")


@dataclass(frozen=True)
class Boundary(WeightsOnly):
    """Forecasts from the weights only, by how they move the samples near the decision boundary.

    Args:
        draws: How many samples near the boundary GradSum is taken on, before training.
        window: How many of the latest verified updates it learns from.
        max_bytes: Above this size, GradSum is kept as a sketch.

    Example:
        >>> Boundary(window=30).name
        'boundary'
    """

    draws: int = 10_000
    window: int = 100
    max_bytes: int = MAX_BYTES
    name: ClassVar[str] = "boundary"


@dataclass(frozen=True)
class GradSum(WeightsOnly):
    """Forecasts from the weights only, as in Sato's paper: by the gradients of all the past samples.

    Args:
        loss: `loss(logits, targets)`, which returns one value a sample. The default is cross-entropy.
        window: How many of the latest verified updates it learns from.
        max_bytes: Above this size, GradSum is kept as a sketch.

    Example:
        >>> GradSum(torch.nn.CrossEntropyLoss(label_smoothing=0.1, reduction="none")).name
        'gradsum'
    """

    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    window: int = 100
    max_bytes: int = MAX_BYTES
    name: ClassVar[str] = "gradsum"
    ef_kind: ClassVar[str] = "paper"
    differentiates_all: ClassVar[bool] = True

    @property
    def recipe(self) -> str:
        """The recipe, with some values of the loss: its name may stay the same when its settings change."""
        logits = torch.tensor([[0.3, -1.2], [-2.1, 0.4], [0.9, 0.7]], dtype=torch.float32)
        try:
            values = [f"{value:.4g}" for value in self.objective(logits, torch.tensor([0, 0, 1])).tolist()]
        except RuntimeError, IndexError:  # a loss with one weight for each class, or on another device
            values = [getattr(self.loss, "__qualname__", type(self.loss).__name__)]
        return " ".join([super().recipe, *values])

    def objective(self, logits: Tensor, labels: Tensor) -> Tensor:
        """L(y, rival) - L(y, label), which is both -PL and NL of the paper. For cross-entropy it is the margin."""
        if self.loss is None:
            return super().objective(logits, labels)
        rivals = rivals_of(logits, labels)
        try:
            values = self.loss(logits, rivals) - self.loss(logits, labels)
        except RuntimeError:  # its class weights have stayed on the host
            values = self.loss(logits.cpu(), rivals.cpu()) - self.loss(logits.cpu(), labels.cpu())
        if values.shape != labels.shape:
            raise ValueError("GradSum's loss must return one value a sample. Give it reduction='none'.")
        return values

    def bandwidth(self, scores: Scores) -> float | None:
        return None

    def scope(self, affordable: Scope) -> Scope:
        return Scope(True, draws=0)  # it takes every sample

    def draw(
        self, scores: Scores, among: np.ndarray, bandwidth: float | None, draws: int, rng: np.random.Generator
    ) -> Draw:
        return Draw(among, np.ones(len(among)), None)


def method_of(given: str | Method) -> Method:
    """The method with this name, unless an instance is given."""
    if isinstance(given, Method):
        return given
    by_name = {method.name: method for method in (Probe, Boundary, GradSum)}
    if given not in by_name:
        raise ValueError(f"method must be one of {list(by_name)}, or an instance such as Probe(), not {given!r}.")
    return by_name[given]()
