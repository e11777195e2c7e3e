"""The engine at work on one live model. Only this writes the state, publishes weights and rolls a model back."""

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.data.past import Past
from lightning_pastacc.core.draft import Draft, blank_report, origin_of
from lightning_pastacc.core.evaluation.checks import output_kind, spread
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.evaluator import Evaluator
from lightning_pastacc.core.evaluation.reader import Reader
from lightning_pastacc.core.evaluation.revision import DataChanged
from lightning_pastacc.core.history.events import Origin, Updated
from lightning_pastacc.core.history.joining import on_another_model
from lightning_pastacc.core.history.ledger import Ledger
from lightning_pastacc.core.history.state import State, Version
from lightning_pastacc.core.models.model import Model
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.process import Estimate, Process
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.versions import Versions


class Session:
    """Each step works on a `Draft`, and changes the state only if it ends well.

    The steps take what `snapshot` returns, which must be called again whenever the model has changed.
    """

    def __init__(self, process: Process, past: Past, ledger: Ledger, model: Model) -> None:
        self.process = process
        self.gate = process.gate
        self.past = past
        self.ledger = ledger
        self.model = model
        self.swaps_weights = False  # whether its owner tests it with other weights than it holds
        self.evaluator = Evaluator(Reader(past, model, process.predict))

    @property
    def state(self) -> State:
        return self.ledger.state

    @property
    def origin(self) -> Origin:
        return origin_of(self.state.history)

    def snapshot(self) -> Weights:
        return self.evaluator.snapshot()

    def close(self) -> None:
        self.evaluator.reader.loader.workers.release()

    def amend(self, **counters: Any) -> None:
        """Change the state's counters in memory. The next commit stores them."""
        self.ledger.state = replace(self.state, **counters)

    def check(self) -> None:
        """Refuse a past or a model that cannot be measured, without measuring it."""
        reader = self.evaluator.reader
        layout = self.past.layout
        weights = self.snapshot()
        with self.evaluator.running():
            self.evaluator.use(weights)
            kind = output_kind(reader, list(layout.sizes))
            some = np.concatenate([spread(span) for span in layout.spans.values()])
            Evaluation(kind, layout, reader.read(some, kind), some).require_scorable()

    def prepare(self, weights: Weights, adopt: bool) -> None:
        state, _ = self._step(lambda draft: draft.prepare(weights, adopt))
        self._commit(state)

    def begin(self, start: Weights, paired: bool) -> None:
        """Start a fit from these weights. With `paired`, its estimate may run them beside the new ones."""
        state, _ = self._step(lambda draft: draft.begin(start, paired))
        self._commit(state)

    def estimate(
        self, candidate: Candidate, since: float, during_training: bool = False, ready: bool = True, budget: int = 0
    ) -> Report:
        """Estimate the change, timed from the `perf_counter` value `since`. If not `ready`, catch up first.

        `budget` takes the place of the method's.
        """

        def work(draft: Draft) -> Report:
            if not ready:  # GradSum is not taken again for a model that this process has seen, though more may train
                draft.ready(() if self.origin.before in self.process.signatures else None)
            return draft.estimate(candidate, during_training, budget or self.process.method.budget)

        self.process.last_probed = None
        state, report = self._step(work)
        if (state.versions, state.calibrations) != (self.state.versions, self.state.calibrations):
            if ready:  # the update's own commit follows
                self.ledger.hold(self._anchored(state))
            else:
                self._commit(state)
        report = replace(report, timings={"estimate": perf_counter() - since})
        if not during_training:
            results = None if candidate.evaluation is None else candidate.evaluation.thinned()
            self.process.remember(Estimate(self.origin, report, results))
            self.process.last_probed = replace(candidate, carry=None)
        return report

    def unmeasured(self, weights: Weights, why: str) -> Report:
        """The report of an update whose estimate failed."""
        blank = blank_report(self.process, self.state, self.origin, weights)
        return replace(blank, verdict="undecided" if self.gate else None, reason=why)

    def sample(self, candidate: Candidate) -> None:
        """Take the results by which a model that gets no full pass is recognised later."""
        self._step(lambda draft: draft.versions.sample(candidate))

    def record(self, report: Report, candidate: Candidate, roll_back: bool) -> Updated:
        """Add an estimated update to the history, and act on its verdict. It reads no sample, but to roll back."""
        state = self.state
        origin = self.origin
        fingerprint = candidate.weights.fingerprint
        kind = candidate.kind or state.versions[origin.start].evaluation.kind
        evaluation = Evaluation.empty(kind) if candidate.evaluation is None else candidate.evaluation
        version = Version(state.new_id(fingerprint), fingerprint, evaluation, candidate.weights, candidate.gradients)
        if candidate.carry and not candidate.evaluated:
            version = replace(version, carried=candidate.carry(), accuracy=candidate.accuracy)
        elif not candidate.evaluated:
            version = replace(version, evaluation=evaluation.thinned())
        self.process.signatures[version.id] = candidate.signature
        state = replace(state, versions=state.versions | {version.id: version})
        return self.settle(Updated(*origin, version.id, report), roll_back, state)

    def verify(self, candidate: Candidate, update: Updated | None = None) -> Report:
        """Give a candidate its full pass, record the result, and act on the verdict."""
        state, result = self._step(lambda draft: draft.verify(candidate, update))
        self.process.last_probed = None
        if isinstance(result, Report):
            self._commit(state)
            return result
        update = result
        report = update.report
        if not state.history.replaced(update) or update.after == state.history.adopted:
            return self.settle(update, roll_back=True, state=state).report
        self._commit(state)
        if report.verdict == "adopt":  # it was, in its time
            later = "A later model has been adopted, and stays published. Verify this one again to judge it anew."
            report = replace(report, verdict="undecided").noting(later)
        return replace(report, rolled_back=False)

    def settle(self, update: Updated, roll_back: bool, state: State | None = None) -> Updated:
        """Act on an update's verdict, and commit it. If storing fails, it is kept in memory, and adopts nothing."""
        state = (state or self.state).with_event(update)
        if update.rejected:
            wanted = roll_back and self.gate is not None and self.gate.rollback
            report = self._roll_back(update, state) if wanted else replace(update.report, rolled_back=False)
            update = replace(update, report=report)
            state = state.with_event(update)
        try:
            self._commit(state)
        except Exception as error:
            if update.report.verdict == "adopt" and update.after != self.state.history.adopted:
                report = replace(update.report, verdict="undecided", reason=f"It could not be stored: {error}")
                state = state.with_event(replace(update, report=report, verified=False))
            self.ledger.hold(self._anchored(state))
            raise
        return update

    def _roll_back(self, update: Updated, state: State) -> Report:
        """Give the model back earlier weights that a replay vouches for, and say in the report what was done."""

        def choose(draft: Draft) -> tuple[Weights | None, bool]:
            """(the weights, whether the model behaves with them as it did before the update)."""
            versions = draft.versions
            for model in (update.before, update.start):
                if versions.stands_in(model) and (weights := versions[model].weights):
                    return weights, versions.behaves_as(update.before, weights)
            return None, False

        why = "The fit's starting weights are back, but the model had been rebuilt, and does not behave as before."
        try:
            _, (weights, as_before) = self._step(choose, state)
        except Exception as error:  # rejected weights must not stay for want of a replay
            weights = state.versions[update.start].weights
            as_before = False
            why = f"The starting weights are back, but the replay that checks them failed: {error}"
        if weights is None or not self.model.fits(weights):
            why = "It was not rolled back: the earlier weights do not fit this model, or no longer give their results."
        else:
            self.evaluator.restore(weights)
            if self.swaps_weights:
                as_before = False
                why = "The earlier weights are back in the model, but not in what swaps others in for evaluation."
        return replace(update.report, rolled_back=as_before).noting("" if as_before else why)

    def _step[T](self, work: Callable[[Draft], T], state: State | None = None) -> tuple[State, T]:
        """(the next state, the result) of some work. If it finds changed samples, follow them and start again."""
        state = state or self.state
        with self.evaluator.running():
            versions = Versions(self.evaluator, self.process, state)
            changed = versions.suspects()
            while True:
                versions.follow_data(changed)
                draft = Draft(versions, state)
                try:
                    result = work(draft)
                    return draft.state, result
                except DataChanged as error:
                    if error.names <= self.evaluator.revised:
                        raise
                    changed = error.names

    def _commit(self, state: State) -> None:
        self.ledger.commit(self._anchored(state), self.model.ranks)

    def _anchored(self, state: State) -> State:
        """The state with its accuracies on joining made comparable with a newly deployed model's."""
        old, new = (each.anchor(bool(self.gate)) for each in (self.state, state))
        if old is None or new is None or old == new:
            return state
        joined = on_another_model(state.joined, state.versions[old].evaluation, state.versions[new].evaluation)
        return replace(state, joined=joined)
