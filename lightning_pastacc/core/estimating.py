"""From new weights to an estimate and a verdict, in a time that does not grow with the past."""

from dataclasses import replace
from itertools import count

import numpy as np

from lightning_pastacc.core.effect import Effect
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.survey import Survey
from lightning_pastacc.core.tally import Tally
from lightning_pastacc.core.upkeep import Upkeep
from lightning_pastacc.core.weights import Weights

MAX_BROKEN_IDS = 1000


class Comparison:
    """One update, from `before` to `after`. Where the baseline is older than that, the probe is `paired`: each
    sample runs under both weights."""

    def __init__(self, upkeep: Upkeep, before: Weights, after: Weights, gate: Gate | None) -> None:
        self.upkeep, self.before, self.after, self.gate = upkeep, before, after, gate
        self.measurer, self.base, self.state = upkeep.measurer, upkeep.base, upkeep.ledger.state
        self.paired = not before.same_as(self.base.weights)

    def effect(self) -> Effect:
        return Effect.of(self.measurer, self.base, self.before, self.after)

    def probe(self, report: Report, effect: Effect, budget: int, rng: np.random.Generator) -> Report:
        """With a gate, each further look doubles the samples read, until half the past would be: then all is."""
        size, passes = len(self.base.reading), 1 + self.paired
        survey = Survey(self.base.cells, self.base.reading, effect.shifts, self._observe, rng, self.paired)
        if size * passes > budget:
            survey.start(budget // passes)
            for look in count(1):
                tally = survey.tally()
                total = survey.tally(since_baseline=True) if self.paired and self.gate else tally
                judged, undecided = self._judged(report, tally, total, look)
                if judged.verdict == "adopt" and self.state.owed:
                    break  # were it overruled, there would be no adopted baseline to go back to
                if judged.verdict != "undecided":
                    ids = self._ids(np.sort(survey.indices[(survey.margins[0] > 0) & (survey.margins[1] <= 0)]))
                    return replace(judged, estimated=tally.change(), samples=passes * len(survey), broken_ids=ids)
                if 4 * len(survey) > size:
                    break
                survey.refine(len(survey), undecided)
        exact = self.exact(report)
        return replace(exact, estimated=exact.actual, actual=None, samples=passes * (len(survey) + size))

    def exact(self, report: Report) -> Report:
        """On the data sets that the past held at the update: its own test data, added since, must not vote."""
        names = [name for name in self.base.sizes if name in report.joined] or list(self.base.sizes)
        base, old, new = (self.upkeep.sweep(w).only(names) for w in (self.base.weights, self.before, self.after))
        tally = Tally.exact(base.groups, old.reading, new.reading)
        total = Tally.exact(base.groups, base.reading, new.reading) if self.paired else tally
        broken = np.flatnonzero(old.reading.right & ~new.reading.right)
        same_rival = old.reading.rivals[broken] == new.reading.rivals[broken]
        return replace(
            self._judged(report, tally, total, 1)[0],
            actual=tally.change(),
            final=True,
            broken_ids=self._ids(self.measurer.past.indices(names)[broken]),
            to_runner_up=float(same_rival.mean()) if len(broken) else None,
        )

    def _judged(self, report: Report, tally: Tally, total: Tally, look: int) -> tuple[Report, np.ndarray]:
        if self.gate is None:
            return replace(report, verdict=None), np.empty(0)
        joined = np.array([self.state.joined[name] for name in tally.groups.sizes])
        verdict, why, undecided = self.gate.judge(tally, total, joined, np.array(self.state.owed), look)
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
