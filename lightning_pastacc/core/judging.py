"""From comparisons to a report and its verdict."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.comparison import CannotCompare, Comparison
from lightning_pastacc.core.electorate import Electorate
from lightning_pastacc.core.gate import Decision, Gate
from lightning_pastacc.core.gradsums import gradients_of
from lightning_pastacc.core.history.events import Origin
from lightning_pastacc.core.history.state import State
from lightning_pastacc.core.methods.effect import Effect
from lightning_pastacc.core.outcome import Outcome
from lightning_pastacc.core.process import PROBING
from lightning_pastacc.core.results import Report, Verdict
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.sampling.totals import Totals
from lightning_pastacc.core.versions import Versions

MAX_BROKEN_IDS = 1000

NONSENSE = (
    "The model scores no better than chance, both before and after, so its outputs or the labels are probably "
    "misread. Check what predict returns."
)


@dataclass(frozen=True)
class Finding:
    """One comparison, and what the gate made of it. The outcome is `None` if the two could not be compared."""

    outcome: Outcome | None
    decision: Decision


@dataclass
class Judge:
    """Measures one update, and holds it to the gate's limits against its origin and against the `adopted` model."""

    versions: Versions
    state: State
    origin: Origin
    candidate: Candidate
    gate: Gate | None
    adopted: str | None
    only: Collection[str] | None = None  # the data sets that the past held at the update

    def __post_init__(self) -> None:
        classes = self.versions[self.adopted].evaluation.kind.classes if self.adopted else None
        self.electorate = Electorate(self.state.joined, classes, self.only)
        # The report's change counts from the first of these.
        gated = [self.adopted, self.origin.start] if self.gate else []
        self.references = [model for model in dict.fromkeys([self.origin.before, *gated]) if model]
        self.newest = self.state.history.guide(self.state.evaluated)

    def estimate(self, report: Report, must_probe: bool, budget: int) -> Report:
        """Fill in a report from a probe, or else from the method's forecast."""
        method = self.versions.process.method
        probabilities = self.versions.inspect(self.candidate, self.origin).probabilities
        if not (method.probes or self.gate or must_probe):
            return self._forecast(report)
        rng = self.versions.rng(PROBING)
        effects = []

        def probe(comparison: Comparison) -> Finding:
            model, guide = comparison.guide(self.newest)
            shifts = np.zeros(guide.slices.classes)
            if comparison.reference == self.origin.before:
                effects.append(self.effect(model, guide))
                shifts = effects[0].shifts
            decide = partial(self._decide, comparison.reference)
            return Finding(*comparison.probe(guide, shifts, budget, rng, decide))

        passes = self.versions.passes.count
        self.candidate.accuracy = None
        findings = self._find(probe)
        if probabilities != self.versions.inspect(self.candidate, self.origin).probabilities:
            findings = self._find(probe)  # its outputs have turned out to be logits
        own = findings[self.origin.before].outcome
        samples = self.versions.passes.count - passes
        report = replace(report, estimated=own.totals.change() if own else None, samples=samples)
        return _with_effect(self._concluded(report, findings), next(iter(effects), None))

    def verify(self, report: Report) -> Report:
        """Fill in a report from full passes."""

        def exact(comparison: Comparison) -> Finding:
            outcome = comparison.exact()
            return Finding(outcome, self._decide(comparison.reference, outcome, 1))

        findings = self._find(exact)
        own = findings[self.origin.before].outcome
        report = self._concluded(replace(report, actual=own.totals.change() if own else None), findings)
        if report.ef or not own:
            return report
        return _with_effect(report, self.effect(self.origin.before, self.voters(self.origin.before)))

    def voters(self, model: str) -> Guide:
        """A model's results on the samples that have a vote."""
        return self.electorate.guide(self.versions[model].evaluation)

    def joined(self, models: Collection[str | None]) -> dict[str, float]:
        """Each data set's accuracy on joining the past. For a new one it is that of the last of `models` to have it."""
        found: dict[str, float] = {}
        for evaluation in (self.versions[model].evaluation for model in models if model):
            names = self.electorate.names(evaluation)
            whole = (n for n in names if evaluation.full or evaluation.parts.sizes[n] == evaluation.layout.sizes[n])
            found |= {name: evaluation.accuracies[name] for name in whole if name in evaluation.accuracies}
        found |= self.state.joined
        return {name: found[name] for name in self.only or self.versions.layout.sizes if name in found}

    def effect(self, model: str, guide: Guide) -> Effect:
        """EF of the update, by the GradSum of its origin, or else of the `model` whose full pass steers it."""
        versions = self.versions
        if gradients_of(versions, self.origin.before, guide):
            model = self.origin.before
        before = versions[self.origin.before].weights
        after = self.candidate.weights
        if not (before and before.tensors and after.tensors):
            return Effect.none(guide, "the weights of one of the two models are not at hand")
        if layer := after.mismatch(before):
            return Effect.none(guide, f"the layers differ: {layer}")
        is_rebuilt = self.origin.start != self.origin.before and versions.same_code(self.origin.start)
        if is_rebuilt or not versions.same_code(self.origin.before):
            return Effect.none(guide, "more than the weights has changed, such as code, an adapter or preprocessing")
        gradients = gradients_of(versions, model, guide)
        taken_under = versions[model].weights
        if gradients is None or taken_under is None or taken_under.mismatch(before):
            return Effect.none(guide, versions.process.no_gradients.get(model, "the earlier model has no GradSum"))
        return Effect.of(versions.evaluator, guide, gradients, before, after)

    def _forecast(self, report: Report) -> Report:
        try:
            comparison = Comparison(self.versions, self.origin.before, self.candidate, self.electorate)
            model, guide = comparison.guide(self.newest)
        except CannotCompare as error:
            return report.noting(self._cannot_compare(self.origin.before, error))
        effect = self.effect(model, guide)
        estimated, why = self.versions.process.method.forecast(self.state.calibrations, guide, effect)
        report = self._with_samples(replace(report, estimated=estimated), len(guide))
        return _with_effect(report, effect).noting(why)

    def _find(self, measure: Callable[[Comparison], Finding]) -> dict[str, Finding]:
        """Compare with each reference. A rejection makes that with the start needless."""
        findings: dict[str, Finding] = {}
        for reference in self.references:
            rejected = any(finding.decision.verdict == "reject" for finding in findings.values())
            if rejected and reference != self.adopted:
                break
            try:
                findings[reference] = measure(Comparison(self.versions, reference, self.candidate, self.electorate))
            except CannotCompare as error:
                undecided = Decision("undecided" if self.gate else None, self._cannot_compare(reference, error))
                findings[reference] = Finding(None, self._divergence(reference) or undecided)
        return findings

    def _decide(self, reference: str, outcome: Outcome, look: int) -> Decision:
        if self.gate is None:
            return Decision(None)
        if divergence := self._divergence(reference):
            return divergence
        if not outcome.sensible():
            return Decision("undecided", NONSENSE)
        is_deployed = reference == (self.adopted or self.origin.before)
        since_joining = self._since_joining(outcome.since_guide) if is_deployed else None
        decision = self.gate.judge(outcome.totals, since_joining, look, len(self.references))
        if decision.verdict != "reject" or reference == self.origin.before:
            return decision
        other = "the weights last adopted" if reference == self.adopted else "the start of the fit"
        return replace(decision, why=f"{decision.why} That counts from {other}.")

    def _divergence(self, reference: str) -> Decision | None:
        """A rejection, if a parameter or a running statistic has stopped being finite. Other buffers may hold any."""
        model = self.versions.model
        before = self.versions[reference].weights
        statistics = [prefix + name for prefix in model.norms for name in ("running_mean", "running_var")]
        if self.gate and before and self.candidate.weights.diverged_from(before, {*model.parameters, *statistics}):
            return Decision("reject", "The update diverged: its weights are not finite.")
        return None

    def _since_joining(self, since_guide: Totals) -> Totals:
        """The totals, with each data set's change counted from its accuracy on joining the past."""
        assert since_guide.before is not None
        joined = self.joined([self.origin.before, self.adopted])
        earlier = np.zeros(len(since_guide.slices))
        for place, name in enumerate(since_guide.slices.datasets.sizes, since_guide.slices.of_datasets.start):
            if name in joined:
                earlier[place] = since_guide.before[place] - joined[name] * since_guide.size[place]
        return replace(since_guide, delta=since_guide.delta + earlier, limits=since_guide.limits + earlier)

    def _cannot_compare(self, reference: str, error: CannotCompare) -> str:
        which = "The model last adopted" if reference == self.adopted else "The earlier model"
        forced = ", or adopt this one with prepare(model, adopt=True)" if self.gate else ""
        return f"{which} {error}. Call prepare on it as it was deployed, and then verify this one{forced}."

    def _concluded(self, report: Report, findings: dict[str, Finding]) -> Report:
        """The report with the verdict that all the findings give, and what the first one saw."""
        decisions = [finding.decision for finding in findings.values()]
        precedence: list[Verdict | None] = ["reject", "undecided", "adopt", None]
        decision = min(decisions, key=lambda decision: precedence.index(decision.verdict))
        deciding = [f for f in findings.values() if decision.verdict == "adopt" or f.decision is decision]
        final = all(finding.outcome is not None and finding.outcome.exact for finding in deciding)
        earlier_reason = "" if self.gate else report.reason  # under a gate, it explained an earlier verdict
        report = replace(report, verdict=decision.verdict, reason=earlier_reason, final=final).noting(decision.why)
        if self.adopted != self.origin.before and self.adopted in findings:
            outcome = findings[self.adopted].outcome
            report = replace(report, since_adopted=outcome.totals.change() if outcome else None)
        if own := findings[self.origin.before].outcome:
            report = replace(report, broken_ids=self._ids(own.broken), to_runner_up=own.to_runner_up)
            report = self._with_samples(report, int(own.totals.size[0]))
        return report.noting(self._unpublished() if report.verdict == "adopt" else "")

    def _with_samples(self, report: Report, voters: int) -> Report:
        """The report with the data sets that voted, and the samples that changed or had no vote."""
        evaluation = self.versions[self.origin.before].evaluation
        left_out = self.versions.layout.total - evaluation.unlabelled - voters
        joined = self.joined([*self.origin, self.adopted])
        report = replace(report, joined=joined, changed_samples=evaluation.changed, left_out=left_out)
        if evaluation.changed >= self.versions.layout.total:
            report = report.noting("Every sample has changed, so the earlier weights ran without a replay.")
        elif evaluation.changed:
            report = report.noting(f"{evaluation.changed:,} samples were edited or appended, which is nobody's loss.")
        if left_out:
            came_later = replace(self.electorate, only=None).names(evaluation) != self.electorate.names(evaluation)
            why = "they came after the update" if came_later else "the earlier model cannot score them"
            report = report.noting(f"{left_out:,} samples had no vote: {why}.")
        return report

    def _unpublished(self) -> str:
        weights = self.candidate.weights
        if weights.lacking:
            return f"The adopted weights lack {weights.lacking[0]}, which only a pickle could hold."
        return "" if weights.published else "The model shows no weights, so the adopted weights are empty."

    def _ids(self, indices: np.ndarray) -> dict[str, list[int]]:
        """At most `MAX_BROKEN_IDS`, evenly spaced, so that the history stays small."""
        some = indices[:: 1 + max(0, len(indices) - 1) // MAX_BROKEN_IDS]
        return {name: source.ids(rows).tolist() for name, source, rows in self.versions.evaluator.past.split(some)}


def _with_effect(report: Report, effect: Effect | None) -> Report:
    return replace(report, ef=effect.by_label, ef_scope=effect.scope).noting(effect.missing) if effect else report
