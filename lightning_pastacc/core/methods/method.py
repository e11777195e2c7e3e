"""What the engine asks of a method. The defaults are those of one that probes, steered by the boundary's GradSum."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from lightning_pastacc.core.evaluation.metrics import margins_of, rivals_of
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.methods.calibration import Calibration
from lightning_pastacc.core.methods.effect import Effect
from lightning_pastacc.core.methods.rerun import Rerun
from lightning_pastacc.core.methods.scope import Scope
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.results import Change
from lightning_pastacc.core.sampling.design import allocate, systematic
from lightning_pastacc.core.sampling.guide import Guide

BUDGET = 2000
MAX_BYTES = 10**9
MAX_NEAR = 2**18  # samples near the boundary that a draw chooses among; more are first thinned at random
DRAW_BATCH = 64  # a batch size that fits for testing may not fit for a backward pass

type Calibrations = dict[str, Calibration]  # by method


class Draw(NamedTuple):
    """The samples that GradSum is taken on."""

    positions: np.ndarray  # in the guide, ascending
    multipliers: np.ndarray
    batch_size: int | None


class Method:
    """A way to estimate the change."""

    name: ClassVar[str]
    ef_kind: ClassVar[str] = "boundary"
    probes: ClassVar[bool] = True  # whether it runs samples by itself; a gate makes any method do so
    differentiates_all: ClassVar[bool] = False  # whether GradSum runs every sample, and so can be the full pass
    budget: int = BUDGET
    tolerance: float | None = None
    draws: int | None = None
    max_bytes: int

    def __post_init__(self) -> None:
        least = {"budget": 20, "draws": 1, "window": 2, "max_bytes": 1}
        for field, value in vars(self).items():
            if field == "draws" and value is None and self.probes:
                continue
            if field in least and not (isinstance(value, int) and value >= least[field]):
                raise ValueError(f"{field} must be a whole number of at least {least[field]}, not {value!r}.")
        if not (self.tolerance is None or (isinstance(self.tolerance, int | float) and 0 < self.tolerance < 0.05)):
            raise ValueError(
                f"tolerance is a fraction above 0 and below 0.05, not {self.tolerance!r}: 0.0005 is 0.05 points."
            )

    # GradSum

    @property
    def recipe(self) -> str:
        """What a stored GradSum must have been taken with, to serve this method."""
        return f"{self.ef_kind} {self.max_bytes}"

    def scope(self, affordable: Scope) -> Scope:
        """What GradSum covers, given what would cost little."""
        return affordable if self.draws is None else Scope(True, self.draws)

    def objective(self, logits: Tensor, labels: Tensor) -> Tensor:
        """What GradSum differentiates, for each sample."""
        return margins_of(logits, labels, rivals_of(logits, labels))

    def bandwidth(self, scores: Scores) -> float | None:
        """How near to the boundary a sample must be to count much."""
        return max(float(np.quantile(np.abs(scores.margins), 0.1, overwrite_input=True)), 1e-6)

    def draw(
        self, scores: Scores, among: np.ndarray, bandwidth: float | None, draws: int, rng: np.random.Generator
    ) -> Draw:
        """Choose samples whose weighted margins have, on average, the gradient of a smoothed count of right samples.

        The smoothed step is the normal distribution function of margin / bandwidth, so each multiplier is its density,
        over the probability of being drawn. Beyond 3.5 bandwidths the density is 0.2% of its peak, and is left out.
        """
        assert bandwidth
        near = among[np.abs(scores.margins[among]) <= 3.5 * bandwidth]
        if not len(near):
            return Draw(near, np.empty(0), DRAW_BATCH)
        kept = min(1.0, MAX_NEAR / len(near))
        near = near[rng.random(len(near), np.float32) < kept] if kept < 1 else near
        near = near[scores.labels[near].argsort(kind="stable")]  # so that each class gets its fair share
        density = np.exp(-0.5 * (scores.margins[near].astype(float) / bandwidth) ** 2)
        ones = np.ones(len(near), np.int64)
        probabilities = allocate(density, ones, draws)
        drawn = systematic(probabilities, ones, rng)[0]
        drawn = drawn[near[drawn].argsort()]
        multipliers = density[drawn] / probabilities[drawn] / kept / (bandwidth * np.sqrt(2 * np.pi))
        return Draw(near[drawn], multipliers, DRAW_BATCH)

    # Learning from earlier updates

    def forecast(self, calibrations: Calibrations, guide: Guide, effect: Effect) -> tuple[Change | None, str]:
        """(the estimate from the weights alone, why there is none or why its interval spans every possible value)."""
        raise NotImplementedError

    def learn(
        self,
        calibrations: Calibrations,
        guide: Guide,
        effect: Effect,
        after: Scores,
        ends: tuple[Weights | None, Weights],
    ) -> Calibrations:
        """Take in a verified update. `ends` are its weights before and after."""
        return calibrations

    def refit(self, calibrations: Calibrations, guide: Guide, rerun: Callable[[], Rerun | None]) -> Calibrations:
        """Bring what has been learnt to today's past. `rerun` gives a way to run earlier weights, if there is one."""
        return calibrations
