"""An engine's settings, and what it has seen in this process. None of it is stored."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.predict import Predict
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.history.events import Origin
from lightning_pastacc.core.methods.method import Method
from lightning_pastacc.core.models.ranks import Ranks
from lightning_pastacc.core.results import Report

PROBING, REPLAYING, DRAWING = range(3)  # independent random streams


class Estimate(NamedTuple):
    """An estimate that was not recorded, for `verify` to put beside the exact result."""

    origin: Origin
    report: Report
    results: Evaluation | None  # some that the model gave, to know it by


@dataclass
class Process:
    method: Method
    predict: Predict
    gate: Gate | None
    seed: int
    signatures: dict[str, str | None] = field(default_factory=dict)  # by model: of the module when it gave its results
    no_gradients: dict[str, str] = field(default_factory=dict)  # by model: why GradSum could not be taken
    estimates: dict[str, Estimate] = field(default_factory=dict)  # by the fingerprint of the weights
    last_probed: Candidate | None = None  # for a later full pass to go on from
    probes: tuple[int, int] = (0, 0)  # an update's number, and how often it has been probed

    def rng(self, update: int, stream: int, ranks: Ranks) -> np.random.Generator:
        """A generator that is the same on all ranks. Each probe of an update gets another."""
        count = 0
        if stream == PROBING:
            count = ranks.broadcast(self.probes[1] + 1 if self.probes[0] == update else 1)
            self.probes = update, count
        return np.random.default_rng([self.seed, update, count, stream])

    def remember(self, estimate: Estimate) -> None:
        """Keep an estimate until changes count from another model."""
        self.estimates = {key: known for key, known in self.estimates.items() if known.origin == estimate.origin}
        self.estimates[estimate.report.weights_after] = estimate
