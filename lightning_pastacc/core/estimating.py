"""From new weights to an estimate and a verdict, in a time that does not grow with the past."""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.building import swept
from lightning_pastacc.core.effect import Effect
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.measuring import Measurer
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.survey import Survey
from lightning_pastacc.core.tally import Tally
from lightning_pastacc.core.weights import Weights

MAX_BROKEN_IDS = 1000


@dataclass(frozen=True, eq=False)
class Comparison:
    """One update, from `before` to `after`, with the baseline that guides it.

    `sweeps` holds the latest full passes by fingerprint, so that none runs twice.
    """

    measurer: Measurer
    base: Baseline
    before: Weights
    after: Weights
    joined: dict[str, float]
    sweeps: dict[str, Baseline]

    @property
    def paired(self) -> bool:
        """The baseline is older than the update, so each probed sample runs under both weights."""
        return not self.before.same_as(self.base.weights)

    def effect(self) -> Effect:
        return Effect.of(self.measurer, self.base, self.before, self.after)

    def sweep(self, weights: Weights) -> Baseline:
        if self.measurer.backend.ranks.any(weights.fingerprint not in self.sweeps):
            for older in list(self.sweeps)[:-1]:
                del self.sweeps[older]
            self.sweeps[weights.fingerprint] = swept(self.measurer, self.base, weights)
        return self.sweeps[weights.fingerprint]

    def probe(self, report: Report, effect: Effect, budget: int, gate: Gate | None, rng: np.random.Generator) -> Report:
        """With a gate, each further look doubles the samples read, until half the past would be: then all is."""
        size, passes = len(self.base.reading), 1 + self.paired
        survey = Survey(self.base.cells, self.base.reading, effect.shifts, self._observe, rng, self.paired)
        if size * passes > budget:
            survey.start(budget // passes)
            for look in count(1):
                tally = survey.tally()
                total = survey.tally(since_baseline=True) if self.paired and gate else tally
                report, undecided = self._judged(report, gate, tally, total, look)
                if report.verdict != "undecided":
                    broken = survey.indices[(survey.margins[0] > 0) & (survey.margins[1] <= 0)]
                    ids = self._ids(np.sort(broken))
                    return replace(report, estimated=tally.change(), samples=passes * len(survey), broken_ids=ids)
                if 4 * len(survey) > size:
                    break
                survey.refine(len(survey), undecided)
        exact = self.exact(report, gate)
        return replace(exact, estimated=exact.actual, actual=None, samples=passes * (len(survey) + size))

    def exact(self, report: Report, gate: Gate | None) -> Report:
        groups, new = self.base.groups, self.sweep(self.after).reading
        old = self.sweep(self.before).reading if self.paired else self.base.reading
        tally = Tally.exact(groups, old, new)
        total = Tally.exact(groups, self.base.reading, new) if self.paired else tally
        broken = np.flatnonzero(old.right & ~new.right)
        return replace(
            self._judged(report, gate, tally, total, 1)[0],
            actual=tally.change(),
            final=True,
            broken_ids=self._ids(broken),
            to_runner_up=float((old.rivals[broken] == new.rivals[broken]).mean()) if len(broken) else None,
        )

    def _judged(
        self, report: Report, gate: Gate | None, tally: Tally, total: Tally, look: int
    ) -> tuple[Report, np.ndarray]:
        if gate is None:
            return replace(report, verdict=None), np.empty(0)
        verdict, why, undecided = gate.judge(tally, total, np.array([self.joined[n] for n in self.base.sizes]), look)
        if self.after.diverged_from(self.before):
            verdict, why = "reject", "The update diverged: its weights are not finite."
        return replace(report, verdict=verdict, reason=why), undecided

    def _observe(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        title = "Past: probe"
        after = self.measurer.reread(self.base, self.after, indices, title).margins
        if self.paired:
            return self.measurer.reread(self.base, self.before, indices, title).margins, after
        return self.base.reading.margins[indices], after

    def _ids(self, indices: np.ndarray) -> dict[str, list[int]]:
        """At most `MAX_BROKEN_IDS`, evenly spaced, so that the history stays small."""
        some = indices[:: 1 + max(0, len(indices) - 1) // MAX_BROKEN_IDS]
        return {name: source.ids(rows) for name, source, rows in self.measurer.past.split(some)}
