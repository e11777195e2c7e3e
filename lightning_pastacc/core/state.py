"""Everything that lasts from one update to the next, as one immutable value."""

from dataclasses import dataclass, field, replace

from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.trail import Trail
from lightning_pastacc.core.weights import Weights


@dataclass(frozen=True, eq=False)
class State:
    baseline: Baseline | None = None
    start: Weights | None = None  # what changes are measured from: the baseline's weights, or newer ones
    history: tuple[Report, ...] = ()
    updates: int = 0
    based_at: int = 0  # the number of updates when the baseline was measured
    joined: dict[str, float] = field(default_factory=dict)  # each data set's accuracy when it joined the past
    newcomers: tuple[str, ...] = ()  # data sets that no update has met yet
    trails: dict[str, Trail] = field(default_factory=dict)  # by method
    adopted: Weights | None = None
    owed: tuple[float, ...] = ()  # what a baseline that was never adopted has lost: overall, then for each class
    fits: dict[str, bool] = field(default_factory=dict)  # for each fit that began, whether it ended
    steps: int = 0  # optimiser steps, over all fits

    @property
    def signature(self) -> str:
        """Tells whether two processes hold the same state, without sending it."""
        base = self.baseline and (self.baseline.weights.fingerprint, self.baseline.sizes, self.baseline.recipe)
        finals = [report.final for report in self.history]
        ends = [weights and weights.fingerprint for weights in (self.start, self.adopted)]
        return repr((base, ends, finals, self.based_at, self.joined, self.fits))

    def with_report(self, report: Report) -> "State":
        """Adds it, or replaces the report of the same update."""
        reports = {earlier.update: earlier for earlier in self.history} | {report.update: report}
        newcomers = tuple(name for name in self.newcomers if name not in report.joined)
        updates = max(self.updates, report.update)
        return replace(self, history=tuple(reports.values()), updates=updates, newcomers=newcomers)

    def made(self, weights: Weights) -> Report | None:
        """The latest update that ended with these weights."""
        return next((r for r in reversed(self.history) if r.weights_after == weights.fingerprint), None)

    def superseded(self, report: Report) -> bool:
        return any(later.update > report.update and later.verdict != "reject" for later in self.history)

    def unverified(self, weights: Weights) -> Report | None:
        """The update that produced these weights, if it still waits for the full pass."""
        report = self.made(weights)
        return report if report and report.update > self.based_at and not (report.actual or report.cumulative) else None

    def lineage(self, last: Report) -> tuple[int, ...]:
        """The updates that lead from the baseline to `last`; none if other changes of the weights came between."""
        assert self.baseline is not None
        chain, wanted = [], last.weights_after
        for report in reversed(self.history):
            if self.based_at < report.update <= last.update and report.weights_after == wanted:
                chain.append(report.update)
                wanted = report.weights_before
        return tuple(reversed(chain)) if wanted == self.baseline.weights.fingerprint else ()
