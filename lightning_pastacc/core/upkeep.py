"""Keeping the state's baseline true of today's past, and ready for an estimate."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from lightning_pastacc.core.accumulating import completed
from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.building import first, refreshed, swept
from lightning_pastacc.core.ledger import Ledger
from lightning_pastacc.core.measuring import LabelsChanged, Measurer
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.trail import Trail
from lightning_pastacc.core.weights import Weights

T = TypeVar("T")
PROBING, REPLAYING, DRAWING = range(3)  # independent random streams


@dataclass
class Memo:
    """What this process has learnt about the current baseline. None of it is stored."""

    checked: Baseline | None = None
    sweeps: dict[str, Baseline] = field(default_factory=dict)  # the last two full passes, so that none runs twice
    estimates: dict[tuple[str, str], Report] = field(default_factory=dict)  # by the weights before and after
    update: int = 0
    looks: int = 0


class Upkeep:
    """Stages its changes in the ledger, for the session to commit. All but `visit` must run inside a `visit`."""

    def __init__(self, measurer: Measurer, ledger: Ledger, memo: Memo, seed: int) -> None:
        self.measurer, self.ledger, self.memo, self.seed = measurer, ledger, memo, seed
        if ledger.state.baseline:
            measurer.reader.probabilities = ledger.state.baseline.probabilities

    @property
    def base(self) -> Baseline:
        if self.ledger.state.baseline is None:
            raise RuntimeError("There is no baseline yet. Call prepare(model) with the weights from before the update.")
        return self.ledger.state.baseline

    @property
    def start(self) -> Weights:
        return self.ledger.state.start or self.base.weights

    @property
    def trail(self) -> Trail:
        method = self.measurer.method
        return self.ledger.state.trails.get(method.name) or Trail(paper=method.draws is None)

    @property
    def current(self) -> bool:
        """Whether this process has already checked the baseline, on this past and in this precision."""
        base, measurer = self.base, self.measurer
        return base is self.memo.checked and (base.sizes, base.precision) == (
            measurer.past.sizes,
            str(measurer.backend.dtype),
        )

    def rng(self, stream: int) -> np.random.Generator:
        update, memo = self.ledger.state.updates + 1, self.memo
        if memo.update != update:
            memo.update, memo.looks = update, 0
        look = 0
        if stream == PROBING:
            memo.looks += 1
            look = self.measurer.backend.ranks.broadcast(memo.looks)
        return np.random.default_rng([self.seed, update, look, stream])

    def visit(self, work: Callable[[], T]) -> T:
        """A label that has changed voids the baseline, but not its weights: measure them again, and carry on."""
        with self.measurer.visiting():
            try:
                return work()
            except LabelsChanged:
                self._renew(first(self.measurer, self.base.weights))
                self.ready(self.start)
                return work()

    def sweep(self, weights: Weights) -> Baseline:
        sweeps = self.memo.sweeps
        if weights.same_as(self.base.weights):
            return self.base
        if self.measurer.backend.ranks.any(weights.fingerprint not in sweeps):
            for older in list(sweeps)[:-1]:
                del sweeps[older]
            sweeps[weights.fingerprint] = swept(self.measurer, self.base, weights)
        return sweeps[weights.fingerprint]

    def refresh(self) -> None:
        self._renew(refreshed(self.measurer, self.base, self.rng(REPLAYING)))

    def _renew(self, new: Baseline) -> None:
        """For the same weights. What the data's own change does to accuracy is no update's loss."""
        if new is not self.base:
            was, now = self.base.accuracies(), new.accuracies()
            joined = {name: at + now[name] - was.get(name, now[name]) for name, at in self.ledger.state.joined.items()}
            self.ledger.stage(baseline=new, joined=joined)
            self.memo.sweeps.clear()
            self.memo.estimates.clear()

    def rebase(self, new: Baseline, update: int | None = None) -> None:
        """For other weights: those of `update`, or of none."""
        if new is not self.ledger.state.baseline:
            self.ledger.stage(baseline=new, owed=(), based_at=self.ledger.state.updates if update is None else update)
            self.memo.sweeps.clear()
            self.memo.estimates.clear()

    def ready(self, start: Weights) -> None:
        """Measure changes from `start`, and do now whatever an estimate needs, so that it waits for nothing."""
        measurer, state = self.measurer, self.ledger.state
        base = completed(measurer, self.base, self.rng(DRAWING))
        start = base.weights if start.same_as(base.weights) else start
        newcomers = tuple(name for name in base.sizes if name not in state.joined or name in state.newcomers)
        joined, trails = dict(state.joined), dict(state.trails)
        for name in newcomers:
            part = base.parts[name] if start is base.weights else measurer.read(start, measurer.past.indices([name]))
            joined[name] = float(part.right.mean())
        if measurer.method.budget is None:
            trail = trails[measurer.method.name] = self.trail.on_past(measurer, base)
            _ = trail.regression, trail.reach
        _ = base.cells
        self.ledger.stage(baseline=base, start=start, joined=joined, newcomers=newcomers, trails=trails)
        self.memo.checked = base
