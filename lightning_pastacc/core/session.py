"""The steps of one update, on one live model: begin, estimate, record, verify."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from lightning_pastacc.core.accumulating import completed
from lightning_pastacc.core.backend import Backend
from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.building import first, refreshed
from lightning_pastacc.core.estimating import Comparison
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.ledger import Ledger
from lightning_pastacc.core.measuring import LabelsChanged, Measurer
from lightning_pastacc.core.methods import Boundary, GradSum, Method, Probe
from lightning_pastacc.core.outputs import Predict
from lightning_pastacc.core.past import Past
from lightning_pastacc.core.reader import Reader
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.state import State
from lightning_pastacc.core.tally import Tally
from lightning_pastacc.core.trail import Trail
from lightning_pastacc.core.weights import Weights

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    method: Method
    predict: Predict
    gate: Gate | None
    seed: int


@dataclass
class Memo:
    """What this process has learnt about the current baseline. None of it is stored."""

    checked: Baseline | None = None
    sweeps: dict[str, Baseline] = field(default_factory=dict)
    estimates: dict[str, Report] = field(default_factory=dict)
    update: int = 0
    looks: int = 0


class Session:
    """Methods take the result of `snapshot`, which must be called again whenever the model has changed."""

    def __init__(self, settings: Settings, past: Past, ledger: Ledger, memo: Memo, backend: Backend) -> None:
        self.method, self.gate, self.seed = settings.method, settings.gate, settings.seed
        self.past, self.ledger, self.memo, self.backend = past, ledger, memo, backend
        self.measurer = Measurer(Reader(past, backend, settings.predict), self.method)
        self.snapshot = self.measurer.snapshot
        if ledger.state.baseline:
            self.measurer.reader.probabilities = ledger.state.baseline.probabilities

    @property
    def state(self) -> State:
        return self.ledger.state

    @property
    def base(self) -> Baseline:
        if self.state.baseline is None:
            raise RuntimeError("There is no baseline yet. Call prepare(model) with the weights from before the update.")
        return self.state.baseline

    @property
    def start(self) -> Weights:
        return self.state.start or self.base.weights

    def stage(self, **changes: Any) -> None:
        """Change the state in memory. The next commit stores it."""
        self.ledger.state = replace(self.state, **changes)

    def commit(self, adopt: Weights | None = None, **changes: Any) -> None:
        if adopt is not None:
            changes["adopted"] = adopt.fingerprint
        self.ledger.commit(replace(self.state, **changes), self.backend.ranks, adopt)

    def check_shapes(self, weights: Weights) -> None:
        if self.state.baseline and (layer := weights.mismatch(self.base.weights)):
            raise ValueError(
                f"The model's layers differ from the baseline's: {layer}. To go on with this model, "
                "call prepare(model) before training it, which makes it the baseline."
            )

    def check(self) -> None:
        """Refuse a past or a model that cannot be measured, without measuring it."""
        with self.backend.evaluating():
            self.measurer.reader.inspect()
            self.measurer.reader.check_repeatable(list(self.past.sizes))

    def begin(self, start: Weights, keep_older: bool = False) -> None:
        """Make `start` what changes are measured from. With `keep_older`, a baseline of older weights will do."""
        self._visit(lambda: self._begin(start, keep_older))

    def _begin(self, start: Weights, keep_older: bool) -> None:
        if self.state.baseline is None or start.mismatch(self.base.weights):
            self._rebase(first(self.measurer, start))
        else:
            self._refresh()
            waiting = self.state.unverified(start)
            if not keep_older and not start.same_as(self.base.weights):
                if waiting:
                    self._verify(start)
                if not start.same_as(self.base.weights):
                    self._rebase(self._compare(start).sweep(start))
        self.memo.estimates.clear()
        self._ready(start)
        self.commit(adopt=start if self.gate and not self.state.adopted else None)

    def _visit(self, work: Callable[[], T]) -> T:
        """A label that has changed voids the baseline, but not its weights: measure them again, and carry on."""
        with self.measurer.visiting():
            try:
                return work()
            except LabelsChanged:
                self._replace_baseline(first(self.measurer, self.base.weights))
                self._ready(self.start)
                return work()

    def _refresh(self) -> None:
        self._replace_baseline(refreshed(self.measurer, self.base, self._rng(stream=1)))

    def _replace_baseline(self, new: Baseline) -> None:
        """For the same weights. What the data's own change does to accuracy is no update's loss."""
        if new is not self.base:
            was, now = self.base.accuracies(), new.accuracies()
            joined = {name: at + now[name] - was.get(name, now[name]) for name, at in self.state.joined.items()}
            self.stage(baseline=new, joined=joined)
            self.memo.sweeps.clear()
            self.memo.estimates.clear()

    def _rebase(self, new: Baseline) -> None:
        self.stage(baseline=new, start=new.weights, based_at=self.state.updates)
        self.memo.sweeps.clear()
        self.memo.estimates.clear()

    def _ready(self, start: Weights) -> None:
        """Do now whatever an estimate from `start` needs, so that it waits for nothing."""
        base = completed(self.measurer, self.base, self._rng(stream=2))
        start = base.weights if start.same_as(base.weights) else start
        joined, trails = dict(self.state.joined), dict(self.state.trails)
        for name in (name for name in base.sizes if name not in joined):
            part = base.parts[name] if start is base.weights else self.measurer.read(start, self.past.indices([name]))
            joined[name] = float(part.right.mean())
        if not isinstance(self.method, Probe):
            trail = trails[self.method.name] = self._trail().on_past(self.measurer, base)
            _ = trail.regression, trail.reach
        _ = base.cells
        self.stage(baseline=base, start=start, joined=joined, trails=trails)
        self.memo.checked = base

    def catch_up(self, always: bool = False) -> None:
        """Outside a fit: replay the baseline unless this process has, and take in data that was added."""
        base, before = self.base, self.state
        same = base is self.memo.checked and base.sizes == self.past.sizes and base.precision == str(self.backend.dtype)
        if always or not same:

            def work() -> None:
                self._refresh()
                self._ready(self.start)

            self._visit(work)
            if (self.base, self.state.joined) != (before.baseline, before.joined):
                self.commit()

    def _trail(self) -> Trail:
        return self.state.trails.get(self.method.name) or Trail(paper=isinstance(self.method, GradSum))

    def _rng(self, stream: int) -> np.random.Generator:
        """Streams: 0 probes, 1 replays, 2 draws GradSum's samples."""
        if self.memo.update != self.state.updates:
            self.memo.update, self.memo.looks = self.state.updates, 0
        self.memo.looks += stream == 0
        look = self.backend.ranks.broadcast(self.memo.looks) if stream == 0 else 0
        return np.random.default_rng([self.seed, self.state.updates + 1, look, stream])

    def _compare(self, weights: Weights, before: Weights | None = None) -> Comparison:
        return Comparison(self.measurer, self.base, before or self.start, weights, self.state.joined, self.memo.sweeps)

    def blank(self, weights: Weights) -> Report:
        names = {"method": self.method.name, "ef_kind": self.method.ef_kind}
        ends = {"weights_before": self.start.fingerprint, "weights_after": weights.fingerprint}
        return Report(self.state.updates + 1, **names, **ends)  # type: ignore[arg-type]

    def estimate(self, weights: Weights, live: bool = False) -> Report:
        """A `live` estimate, during training, always probes and gives no verdict."""
        self.check_shapes(weights)
        return self._visit(lambda: self._estimate(weights, live))

    def _estimate(self, weights: Weights, live: bool) -> Report:
        comparison = self._compare(weights)
        effect = comparison.effect()
        report = replace(self.blank(weights), ef=effect.by_label(self.base, self.method.ef_kind), reason=effect.missing)
        if isinstance(self.method, Probe) or self.gate or live:
            budget = getattr(self.method, "budget", Probe.budget)
            return comparison.probe(report, effect, budget, None if live else self.gate, self._rng(stream=0))
        estimated, why = self._trail().forecast(self.base, effect)
        return replace(report, estimated=estimated, reason=why)

    def record(self, report: Report, weights: Weights, decide: bool) -> Report:
        """Add an update to the history. With `decide`, act on its verdict now: no exact result will follow."""
        report = self._rolled_back(report, self.start) if decide else report
        self.ledger.state = self.state.with_report(report)
        self.commit(adopt=weights if decide and report.verdict == "adopt" else None)
        return report

    def _rolled_back(self, report: Report, start: Weights) -> Report:
        if not (self.gate and self.gate.rollback and report.verdict == "reject"):
            return report
        self.backend.load(start)
        self.measurer.live = start
        return replace(report, rolled_back=True)

    def verify(self, weights: Weights) -> Report:
        """The full pass. It is the next baseline too, unless the gate rejects the model."""
        self.check_shapes(weights)
        report = self._visit(lambda: self._verify(weights))
        if report.actual and report.weights_before == self.start.fingerprint != report.weights_after:
            report = self._rolled_back(report, self.start)
            if report.rolled_back:
                self.ledger.state = self.state.with_report(report)
                self.commit()
        return report

    def _verify(self, weights: Weights) -> Report:
        clock, waiting = perf_counter(), self.state.unverified(weights)
        if waiting is None and not self.start.same_as(self.base.weights):
            self._rebase(self._compare(self.start).sweep(self.start))
            self._ready(self.start)
        base, comparison = self.base, self._compare(weights, self.base.weights)
        report = waiting or self.memo.estimates.get(weights.fingerprint) or self.blank(weights)
        if waiting is None and weights.same_as(base.weights):  # nothing has changed, so there is nothing to record
            self.memo.sweeps[weights.fingerprint] = base
            earlier = (r for r in reversed(self.state.history) if r.weights_after == weights.fingerprint)
            return next(earlier, None) or comparison.exact(report, self.gate)

        new, trails = comparison.sweep(weights), self.state.trails
        if report.weights_before != base.weights.fingerprint:
            several = Tally.exact(base.groups, base.reading, new.reading).change()
            actual = report.estimated if report.final else None
            report = replace(report, actual=actual, cumulative=several, cumulative_updates=self.state.lineage(report))
        else:
            effect = comparison.effect()
            report = replace(comparison.exact(report, self.gate), ef=effect.by_label(base, self.method.ef_kind))
            if isinstance(self.method, Boundary | GradSum):
                trails = trails | {self.method.name: self._trail().after_update(base, new, effect, self.method.window)}

        self.ledger.state = self.state.with_report(report)
        self.stage(trails=trails)
        adopt = weights if report.verdict == "adopt" else None
        if report.verdict != "reject":
            self._rebase(new)
            self._ready(weights)
        elif self.state.adopted == weights.fingerprint:  # the estimate had adopted it
            adopt = base.weights
        report = replace(report, timings={**report.timings, "verify": perf_counter() - clock})
        self.ledger.state = self.state.with_report(report)
        self.commit(adopt=adopt)
        return report
