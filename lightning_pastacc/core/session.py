"""The steps of one update, on one live model: begin, estimate, record, verify."""

from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from lightning_pastacc.core.backend import Backend
from lightning_pastacc.core.building import first
from lightning_pastacc.core.estimating import Comparison
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.ledger import Ledger
from lightning_pastacc.core.measuring import Measurer
from lightning_pastacc.core.methods import Method, Probe
from lightning_pastacc.core.outputs import Predict
from lightning_pastacc.core.past import Past
from lightning_pastacc.core.reader import Reader
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.state import State
from lightning_pastacc.core.tally import Tally
from lightning_pastacc.core.upkeep import PROBING, Memo, Upkeep
from lightning_pastacc.core.weights import Weights


@dataclass(frozen=True)
class Settings:
    method: Method
    predict: Predict
    gate: Gate | None
    seed: int


class Session:
    """Methods take the result of `snapshot`, which must be called again whenever the model has changed."""

    def __init__(self, settings: Settings, past: Past, ledger: Ledger, memo: Memo, backend: Backend) -> None:
        self.method, self.gate = settings.method, settings.gate
        self.past, self.ledger, self.memo, self.backend = past, ledger, memo, backend
        self.measurer = Measurer(Reader(past, backend, settings.predict), self.method)
        self.upkeep = Upkeep(self.measurer, ledger, memo, settings.seed)
        self.snapshot = self.measurer.snapshot

    @property
    def state(self) -> State:
        return self.ledger.state

    def check(self) -> None:
        """Refuse a past or a model that cannot be measured, without measuring it."""
        with self.backend.evaluating():
            self.measurer.reader.inspect()
            self.measurer.reader.check_repeatable(list(self.past.sizes))

    def check_shapes(self, weights: Weights) -> None:
        if self.state.baseline and (layer := weights.mismatch(self.state.baseline.weights)):
            raise ValueError(
                f"The model's layers differ from the baseline's: {layer}. To go on with this model, "
                "call prepare(model) before training it, which makes it the baseline."
            )

    def begin(self, start: Weights, keep_older: bool = False, adopt: bool = False) -> None:
        """Make `start` what changes are measured from. With `keep_older`, a baseline of older weights will do."""
        self.upkeep.visit(lambda: self._begin(start, keep_older, adopt))
        self.ledger.commit(self.backend.ranks)

    def _begin(self, start: Weights, keep_older: bool, adopt: bool) -> None:
        upkeep = self.upkeep
        if self.state.baseline is None or start.mismatch(upkeep.base.weights):
            upkeep.rebase(first(self.measurer, start))
        else:
            upkeep.refresh()
            keep_older &= not self._unadopted(start)
            if not keep_older and self.state.unverified(start) and not start.same_as(upkeep.base.weights):
                upkeep.ready(upkeep.start)
                self._verify(start)
        adopted, made = self.state.adopted, self.state.made(start)
        if self.gate and (
            adopted is None or start.mismatch(adopted) or (adopt and not (made and made.verdict == "reject"))
        ):
            self.ledger.stage(adopted=start)
        self._move_to(start, keep_older)

    def _unadopted(self, weights: Weights) -> bool:
        return bool(self.gate and self.state.adopted and not weights.same_as(self.state.adopted))

    def _move_to(self, start: Weights, keep_older: bool = False) -> None:
        """An update from weights that were never adopted owes the gate whatever they had lost already."""
        upkeep, owed = self.upkeep, np.empty(0)
        if self.state.adopted and self._unadopted(start):
            if not self.state.owed:
                upkeep.rebase(upkeep.sweep(self.state.adopted))
            step = Tally.exact(upkeep.base.groups, upkeep.base.reading, upkeep.sweep(start).reading)
            owed = np.add(self.state.owed or 0, (-step.delta / step.size.clip(1))[: 1 + upkeep.base.classes])
        if not keep_older:
            upkeep.rebase(upkeep.sweep(start))
        self.ledger.stage(owed=tuple(owed.tolist()))
        upkeep.ready(start)

    def catch_up(self) -> None:
        """Outside a fit: replay the baseline, and take in data that was added."""

        def work() -> None:
            self.upkeep.refresh()
            self.upkeep.ready(self.upkeep.start)

        before = self.state
        self.upkeep.visit(work)
        if (self.state.baseline, self.state.joined) != (before.baseline, before.joined):
            self.ledger.commit(self.backend.ranks)

    def blank(self, weights: Weights) -> Report:
        return Report(
            self.state.updates + 1,
            method=self.method.name,
            ef_kind=self.method.ef_kind,
            joined=self.state.joined,
            weights_before=self.upkeep.start.fingerprint,
            weights_after=weights.fingerprint,
        )

    def estimate(self, weights: Weights, since: float, live: bool = False) -> Report:
        """Timed from the `perf_counter` value `since`. A `live` one, during training, probes and gives no verdict."""
        report = self.upkeep.visit(lambda: self._estimate(weights, live))
        report = replace(report, timings={"estimate": perf_counter() - since})
        if not live:
            self.memo.estimates[report.weights_before, report.weights_after] = report
        return report

    def _estimate(self, weights: Weights, live: bool) -> Report:
        upkeep = self.upkeep
        comparison = Comparison(upkeep, upkeep.start, weights, None if live else self.gate)
        effect = comparison.effect()
        report = replace(self.blank(weights), ef=effect.by_label(upkeep.base), reason=effect.missing)
        if self.method.budget or self.gate or live:
            return comparison.probe(report, effect, self.method.budget or Probe.budget, upkeep.rng(PROBING))
        estimated, why = upkeep.trail.forecast(upkeep.base, effect)
        return replace(report, estimated=estimated, reason=why)

    def record(self, report: Report, weights: Weights, roll_back: bool) -> Report:
        """Add an estimated update to the history, and act on its verdict."""
        self._settle(report, weights)
        return self._commit(report, self.upkeep.start if roll_back else None)

    def _settle(self, report: Report, weights: Weights) -> None:
        """The one place where a verdict moves the adopted weights."""
        self.ledger.add(report)
        if self.state.superseded(report):
            return
        if report.verdict == "adopt":
            self.ledger.stage(adopted=weights, owed=())
        elif report.verdict == "reject" and self.state.adopted and self.state.adopted.same_as(weights):
            self.ledger.stage(adopted=self.upkeep.base.weights)  # the exact result overrules the estimate

    def _commit(self, report: Report, restore: Weights | None) -> Report:
        """The one place where a verdict changes the model. Call it outside a visit, which would undo that."""
        if restore and self.gate and self.gate.rollback and report.verdict == "reject":
            self.backend.load(restore)
            self.measurer.live, report = restore, replace(report, rolled_back=True)
        self.ledger.add(report)
        self.ledger.commit(self.backend.ranks)
        return report

    def verify(self, weights: Weights) -> Report:
        """The full pass. It is the next baseline too, unless the gate rejects the model."""
        report = self.upkeep.visit(lambda: self._verify(weights))
        if report.update > self.state.updates:  # the weights are the baseline's, so there is nothing to record
            return report
        undoable = report.weights_before == self.upkeep.base.weights.fingerprint and not self.state.superseded(report)
        return self._commit(report, self.upkeep.base.weights if undoable else None)

    def _verify(self, weights: Weights) -> Report:
        clock, upkeep = perf_counter(), self.upkeep
        report = self.state.unverified(weights)
        if report is None:
            report = self.memo.estimates.get((upkeep.start.fingerprint, weights.fingerprint)) or self.blank(weights)
            if not upkeep.start.same_as(upkeep.base.weights):
                self._move_to(upkeep.start)
            report = replace(report, update=self.state.updates + 1)
            latest = self.state.made(weights)
            if weights.same_as(upkeep.base.weights):
                return latest or Comparison(upkeep, weights, weights, self.gate).exact(report)
            if latest and (latest.update, latest.weights_before) == (self.state.updates, report.weights_before):
                report = latest  # rejected a moment ago: judged again, it is still one update
        report = self._measured(report, weights)
        self._settle(report, weights)
        if report.verdict != "reject":
            upkeep.rebase(upkeep.sweep(weights), report.update)
        stays = self.state.superseded(report) or (report.verdict == "reject" and report.cumulative)
        upkeep.ready(upkeep.start if stays else upkeep.base.weights)
        report = replace(report, timings={**report.timings, "verify": perf_counter() - clock})
        self.ledger.add(report)
        return report

    def _measured(self, report: Report, weights: Weights) -> Report:
        """With the exact change from the baseline: the update's own, or that of all the updates since."""
        upkeep = self.upkeep
        base, new = upkeep.base, upkeep.sweep(weights)
        if report.weights_before != base.weights.fingerprint:
            several = Tally.exact(base.groups, base.reading, new.reading).change()
            actual = report.estimated if report.final else None
            return replace(report, actual=actual, cumulative=several, cumulative_updates=self.state.lineage(report))
        comparison = Comparison(upkeep, base.weights, weights, self.gate)
        if report.ef and not self.method.window:  # the estimate has EF already, and there is no trail to extend
            return comparison.exact(report)
        effect = comparison.effect()
        if self.method.window and report.actual is None:
            trail = upkeep.trail.after_update(base, new, effect, self.method.window)
            self.ledger.stage(trails=self.state.trails | {self.method.name: trail})
        return replace(comparison.exact(report), ef=report.ef or effect.by_label(base))
