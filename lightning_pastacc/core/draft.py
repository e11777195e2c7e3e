"""Working out the next state: the events that `prepare`, a fit and `verify` add, and the passes that they take."""

from collections.abc import Collection
from dataclasses import replace
from time import perf_counter

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.comparison import CannotCompare, Comparison
from lightning_pastacc.core.electorate import Electorate
from lightning_pastacc.core.evaluation.backward import NotDifferentiable
from lightning_pastacc.core.gradsums import keep_features, take_gradients
from lightning_pastacc.core.history.events import History, Origin, Prepared, Started, Updated
from lightning_pastacc.core.history.joining import on_other_samples
from lightning_pastacc.core.history.state import State
from lightning_pastacc.core.judging import Judge
from lightning_pastacc.core.methods.rerun import Rerun
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.process import Process
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.steering import Steering, steering_model
from lightning_pastacc.core.versions import Versions


def blank_report(process: Process, state: State, origin: Origin, weights: Weights) -> Report:
    """The next update's report, before anything is measured."""
    before = state.versions[origin.before]
    voting = Electorate(state.joined).names(before.evaluation)
    return Report(
        state.updates + 1,
        method=process.method.name,
        ef_kind=process.method.ef_kind,
        joined={name: at for name, at in before.evaluation.accuracies.items() if name in voting} | state.joined,
        weights_before=before.fingerprint,
        weights_after=weights.fingerprint,
    )


def origin_of(history: History) -> Origin:
    if history.origin is None:
        raise RuntimeError("No model is known yet. Call prepare(model) with the model from before the update.")
    return history.origin


class Draft:
    """One step's changes to the state. The session commits them, or throws them away if the step fails."""

    def __init__(self, versions: Versions, state: State) -> None:
        self.versions = versions
        self.process = versions.process
        self.gate = versions.process.gate
        self._first = state
        self._state = state

    @property
    def state(self) -> State:
        """The state so far, with what the versions have learnt."""
        joined = self._first.joined
        if anchor := self._first.anchor(bool(self.gate)):
            joined = on_other_samples(joined, self._first.versions[anchor].evaluation, self.versions[anchor].evaluation)
        return replace(self._state, versions=dict(self.versions.known), joined=self._state.joined | joined)

    @property
    def history(self) -> History:
        return self._state.history

    # Before an update

    def prepare(self, weights: Weights, adopt: bool) -> None:
        """Evaluate a model, and make it what changes count from. Only the first is adopted without a verdict."""
        model = self._know(weights)
        self._evaluate(model)
        adopted = self.history.adopted
        if adopt and adopted not in (None, model):
            self._overrule(model)
        else:
            self._add(Prepared(model, adopts=adopted is None and (adopt or bool(self.gate))))
        self.ready()

    def begin(self, weights: Weights, paired: bool) -> None:
        """Start a fit. With `paired`, a deployed model needs no full pass if an earlier one's can steer the draw."""
        start = self._know(weights)
        guide = self.history.guide(self.state.evaluated)
        if self.gate and start != self.history.deployed(gated=True):
            needs_pass = True  # else the gate would need a paired draw beside the one against the adopted model
        else:
            rebuilt = self._before(start) != start
            needs_pass = not (rebuilt or (paired and steering_model(self.versions, start, guide)))
        if needs_pass:
            self._evaluate(start)
        elif not len(self.versions[start].evaluation):
            candidate = Candidate(weights, self.versions[start].evaluation.kind)
            self.versions.sample(candidate)
            self.versions.add(start, candidate)
        self._add(Started(start, self._before(start), adopts=bool(self.gate) and self.history.adopted is None))
        self.ready()

    def _know(self, weights: Weights) -> str:
        """The id of the live model with these weights: a known one, or a new one that has no results yet."""
        versions = self.versions
        preferred = [self.history.deployed(bool(self.gate)) or "", *self.history.line[:1]]
        if model := versions.recognise(weights, preferred):
            return model
        candidate = Candidate(weights)
        versions.inspect(candidate, (), list(versions.layout.sizes))
        model = self._state.new_id(weights.fingerprint)
        versions.add(model, candidate)
        return model

    def _evaluate(self, model: str) -> None:
        """Give the live model a full pass if it has had none, and complete its update if that is waiting."""
        if self.versions[model].evaluation.full:
            self.versions.fill(model)
        else:
            self.versions.rerun(model)
        if not self.history.line:
            self.versions[model].evaluation.require_scorable()
        if update := self._pending(model):
            self._complete(update, self._as_candidate(model))

    def _before(self, start: str) -> str:
        """What a fit's change counts from: its start, unless that is the deployed model rebuilt.

        New layers, code, adapters or preprocessing are part of the update. Other weights alone are another start.
        """
        deployed = self.history.deployed(bool(self.gate))
        if deployed is None or deployed == start:
            return start
        evaluation = self.versions[deployed].evaluation
        rebuilt = evaluation.full and len(evaluation) and not self.versions.stands_in(deployed)
        return deployed if rebuilt else start

    def _overrule(self, model: str) -> None:
        """Adopt a model whatever the gate would say, as an update of its own."""
        adopted = self.history.adopted
        assert adopted
        origin = Origin(adopted, adopted)
        candidate = self._as_candidate(model)
        judge = Judge(self.versions, self.state, origin, candidate, gate=None, adopted=adopted)
        measured = judge.verify(blank_report(self.process, self.state, origin, candidate.weights))
        report = replace(measured, verdict="adopt", reason="Adopted by prepare(model, adopt=True), without a verdict.")
        self._add(Updated(*origin, model, report.noting(measured.reason if measured.actual else ""), verified=True))

    def ready(self, parameters: Collection[str] | None = None) -> None:
        """Do now whatever an estimate needs, so that it waits for nothing. GradSum must cover the `parameters`."""
        versions = self.versions
        origin = self._runnable_origin()
        judge = self._judge(origin, Candidate(versions.evaluator.live))
        for model in judge.references:
            if model == origin.before and not versions[model].evaluation.full:
                versions.fill(model, versions.layout.sizes.keys() - self._first.joined.keys())  # they join under it
            source = steering_model(versions, model, judge.newest)
            if source is None:
                continue
            versions.fill(source)
            steering = Steering(versions, model, judge.voters(source), self.process.method.budget)
            if not len(steering.measured):
                continue
            steering.make_ready(bool(self.gate))
            _ = versions[source].evaluation.accuracies, versions[source].evaluation.unlabelled
            if model == origin.before:
                take_gradients(steering, source, versions.evaluator.trainable if parameters is None else parameters)
                self._refit(source, judge)

    def _runnable_origin(self) -> Origin:
        """The origin. If none of its samples is left to replay, its weights are evaluated as a new model."""
        origin = origin_of(self.history)
        version = self.versions[origin.before]
        lost_all = version.evaluation.full and not len(version.evaluation)
        if not (lost_all and version.weights and version.weights.tensors and self.versions.fits(origin.before)):
            return origin
        model = self._know(version.weights)
        self.versions.rerun(model, changed=self.versions.layout.total)
        self._add(Prepared(model))
        return Origin(model, model)

    def _refit(self, model: str, judge: Judge) -> None:
        versions = self.versions
        method = self.process.method
        guide = judge.voters(model)
        calibrations = self._state.calibrations
        earlier = self._first.history.guide(self._first.evaluated)
        if calibrations and earlier not in (None, model) and not versions.same_code(str(earlier)):
            calibrations = {}  # they were learnt on other layers or other code

        def rerun() -> Rerun | None:
            kind = versions[model].evaluation.kind
            return Rerun(versions.evaluator, method.objective, kind, guide) if versions.stands_in(model) else None

        try:
            calibrations = method.refit(calibrations, guide, rerun)
        except NotDifferentiable:  # the earlier updates cannot be brought to today's past, so it learns anew
            calibrations = {}
        self._state = replace(self._state, calibrations=calibrations)

    # After an update

    def estimate(self, candidate: Candidate, during_training: bool, budget: int) -> Report:
        """Estimate the change from the origin. During training it always probes, and gives no verdict."""
        origin = origin_of(self.history)
        judge = self._judge(origin, candidate, gated=not during_training)
        blank = blank_report(self.process, self.state, origin, candidate.weights)
        return judge.estimate(blank, during_training, budget)

    def verify(self, candidate: Candidate, update: Updated | None = None) -> Updated | Report:
        """Give a candidate its full pass, and judge it. `update` is the one that made it, if that is known.

        A model that is both the origin and deployed makes no update, and gets only a report.
        """
        clock = perf_counter()
        versions = self.versions
        if update is None:
            self.ready()
        origin = Origin(update.start, update.before) if update else origin_of(self.history)
        versions.inspect(candidate, origin)
        versions.recall(candidate)
        versions.evaluate(candidate)
        preferred = [*(pending.after for pending in reversed(self.history.pending)), origin.before]
        model = update.after if update else versions.identify(candidate, preferred)
        model = model or self._state.new_id(candidate.weights.fingerprint)
        versions.add(model, candidate)
        if update := update or self._pending(model):
            update = self._complete(update, candidate)
        elif model == origin.before and (self.gate is None or model == self.history.adopted):
            self.ready()
            return self._unchanged(model, candidate)
        else:
            update = self._new_update(model, candidate)
        self.ready()
        if update.rejected:
            keep_features(versions, model, self._judge(origin, candidate).voters(model))
        timings = {**update.report.timings, "verify": perf_counter() - clock}
        return self._add_update(replace(update, report=replace(update.report, timings=timings)))

    def _unchanged(self, model: str, candidate: Candidate) -> Report:
        for update in reversed(self.history.updates):
            if update.after == model and update.verified and (self.gate is None or update.report.verdict == "adopt"):
                return update.report
        origin = Origin(model, model)
        blank = blank_report(self.process, self.state, origin, candidate.weights)
        return self._judge(origin, candidate).verify(blank)

    def _new_update(self, model: str, candidate: Candidate) -> Updated:
        origin = origin_of(self.history)
        if model == origin.before and self.history.adopted:  # it was prepared, and now asks for a verdict
            origin = Origin(self.history.adopted, self.history.adopted)
        report = self._earlier_estimate(origin, candidate)
        for last in self.history.updates[-1:]:
            if (last.before, last.after) == (origin.before, model) and last.report.verdict in ("reject", "undecided"):
                report = replace(last.report, rolled_back=False)  # judged again, it is still one update
        judge = self._judge(origin, candidate)
        update = Updated(*origin, model, judge.verify(report), verified=True)
        if update.report.actual is None:
            update = self._with_cumulative(update, judge, self.history.guide(self._first.evaluated))
        elif report.actual is None:
            self._learn(judge)
        return self._add_update(update)

    def _earlier_estimate(self, origin: Origin, candidate: Candidate) -> Report:
        """The report of this process's last estimate for a candidate, or a blank one."""
        assert candidate.evaluation is not None
        blank = blank_report(self.process, self.state, origin, candidate.weights)
        estimate = self.process.estimates.get(candidate.weights.fingerprint)
        if estimate is None or estimate.origin != origin:
            return blank
        results = estimate.results
        same_past = results is not None and results.layout == candidate.evaluation.layout
        same_model = results is None or (same_past and self.versions.shows(candidate, results))
        return replace(estimate.report, update=blank.update) if same_model else blank

    def _complete(self, update: Updated, candidate: Candidate) -> Updated:
        """Add the exact result to an update that has only an estimate.

        If its start had no full pass, this one measures several updates at once. The estimate's verdict then stands,
        unless there is none: only that is worth a pass under the start too.
        """
        old = update.report
        earlier = self.history.until(update)
        judge = self._judge(Origin(update.start, update.before), candidate, earlier, old.joined or None)
        start_evaluated = update.before in self._first.evaluated
        new = old
        if start_evaluated or (self.gate and old.verdict in (None, "undecided")):
            new = judge.verify(old)
        if start_evaluated and new.actual:
            self._learn(judge)
        settled = old.verdict in ("adopt", "reject")
        if (settled and new.verdict == "undecided") or (old.verdict and self.gate is None):
            new = replace(new, verdict=old.verdict, reason=old.reason, final=old.final)
        elif new.verdict == "adopt" and old.verdict != "adopt" and self.history.replaced(update):
            new = replace(new, verdict="undecided").noting("A later model was adopted before this one was measured.")
        new = replace(new, rolled_back=old.rolled_back and new.verdict == "reject")
        update = replace(update, report=new, verified=True)
        if not start_evaluated:
            update = self._with_cumulative(update, judge, earlier.guide(self._first.evaluated))
        return self._add_update(update)

    def _with_cumulative(self, update: Updated, judge: Judge, since: str | None) -> Updated:
        """The update with the exact change since an earlier full pass, if there is one to compare with."""
        if since in (None, update.before, update.after):
            return update
        try:
            totals = Comparison(self.versions, str(since), judge.candidate, judge.electorate).exact().totals
        except CannotCompare:
            return update
        updates = self.history.lineage(update, str(since))
        return replace(update, report=replace(update.report, cumulative=totals.change(), cumulative_updates=updates))

    def _learn(self, judge: Judge) -> None:
        """Let a weights-only method learn from a verified update, on the whole of today's past."""
        if self.process.method.probes:
            return
        candidate = judge.candidate
        assert candidate.evaluation is not None
        before = judge.origin.before
        guide = replace(judge.electorate, only=None).guide(self.versions[before].evaluation)
        after = guide.pick(candidate.evaluation.scores)
        ends = self.versions[before].weights, candidate.weights
        learnt = self.process.method.learn(self._state.calibrations, guide, judge.effect(before, guide), after, ends)
        self._state = replace(self._state, calibrations=learnt)

    # Shared

    def _judge(
        self,
        origin: Origin,
        candidate: Candidate,
        history: History | None = None,
        only: Collection[str] | None = None,
        gated: bool = True,
    ) -> Judge:
        adopted = (history or self.history).adopted if self.gate else None
        return Judge(self.versions, self.state, origin, candidate, self.gate if gated else None, adopted, only)

    def _pending(self, model: str) -> Updated | None:
        return next((update for update in reversed(self.history.pending) if update.after == model), None)

    def _as_candidate(self, model: str) -> Candidate:
        version = self.versions[model]
        assert version.weights
        return Candidate(version.weights, version.evaluation.kind, evaluation=version.evaluation)

    def _add(self, event: Prepared | Started | Updated) -> None:
        self._state = self.state.with_event(event)

    def _add_update(self, update: Updated) -> Updated:
        self._add(update)
        return update
