"""The known models, kept true of today's past and checked against the live one."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.data.digests import UNKNOWN
from lightning_pastacc.core.evaluation.backward import NotDifferentiable
from lightning_pastacc.core.evaluation.checks import checked_outputs, output_kind
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.evaluator import Evaluator
from lightning_pastacc.core.evaluation.outputs import OutputKind
from lightning_pastacc.core.evaluation.replay import REPLAY, replay_positions, replay_size, same_verdicts
from lightning_pastacc.core.evaluation.revision import revised, shrunk, through_another_pipeline
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.history.state import State, Version
from lightning_pastacc.core.methods.accumulating import Accumulation
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.passes import Passes
from lightning_pastacc.core.process import DRAWING, REPLAYING, Process
from lightning_pastacc.core.sampling.guide import Guide


class Versions:
    """A working copy of the state's versions, which it improves as it runs models. Use it inside `running`."""

    def __init__(self, evaluator: Evaluator, process: Process, state: State) -> None:
        self.evaluator = evaluator
        self.model = evaluator.model
        self.layout = evaluator.past.layout
        self.process = process
        self.known = dict(state.versions)
        self.update = state.updates + 1
        self.guide = state.history.guide(state.evaluated)
        self.signature = self.model.signature()
        self.passes = Passes(evaluator, process.method)
        self._runs: dict[str, Candidate] = {}
        self._replays: dict[tuple[str, Weights], bool] = {}

    def __getitem__(self, id: str) -> Version:
        return self.known[id]

    def rng(self, stream: int) -> np.random.Generator:
        return self.process.rng(self.update, stream, self.model.ranks)

    # Following the data

    def suspects(self) -> set[str]:
        """The data sets that must be read whole before any stored result is used."""
        evaluations = [version.evaluation for version in self.known.values()]
        if any(evaluation.full and len(evaluation.spare) and not len(evaluation) for evaluation in evaluations):
            return set(self.layout.sizes)  # the samples that they have lost may be back
        return {name for evaluation in evaluations for name in shrunk(evaluation, self.layout)}

    def follow_data(self, names: Collection[str]) -> None:
        """Move all results to today's layout, reading these data sets for their labels and digests."""
        any_kind = OutputKind(2, False, 0)  # margins are not used
        today = {
            name: self.evaluator.read(self.evaluator.live, any_kind, self.layout.indices([name]), "Past: changed data")
            for name in self.layout.sizes
            if name in names
        }
        self._revise(today)

    def _revise(self, today: Mapping[str, Scores]) -> None:
        # A model with a few results has too few to tell a new pipeline from edits, so its guide tells.
        piped_for_guide = through_another_pipeline(self[self.guide].evaluation, today) if self.guide else set()
        for id, version in self.known.items():
            old = version.evaluation
            if not today and old.layout == self.layout:
                continue
            piped = through_another_pipeline(old, today) if old.full else piped_for_guide
            new = revised(old, self.layout, today, piped)
            lost_samples = len(new) != len(old) or len(new.spare) != len(old.spare)
            gradients = None if lost_samples else version.gradients
            accuracy = None if today else version.accuracy
            self.known[id] = replace(version, evaluation=new, gradients=gradients, accuracy=accuracy)
        if today:
            self.evaluator.revised |= today.keys()
            self.process.signatures.clear()
            self._replays.clear()

    def _follow_full_pass(self, today: Scores) -> None:
        """A full pass has seen every sample, so it finds every change, and every sample that has come back."""
        names = set()
        for evaluation in (version.evaluation for version in self.known.values()):
            now = today if evaluation.indices is None else today[evaluation.indices]
            differing = np.flatnonzero(~evaluation.scores.same_samples(now))
            names |= set(self.layout.names_of(evaluation.indices_at(differing)))
            if evaluation.full and len(evaluation.spare):
                names |= set(self.layout.names_of(evaluation.gaps()))
        self._revise({name: today[self.layout.spans[name]] for name in names - self.evaluator.revised})

    def fill(self, id: str, names: Collection[str] | None = None) -> None:
        """Measure what a model has no result for, in these data sets or in all, if it can be run."""
        gaps = self[id].evaluation.gaps(names)
        if len(gaps) and self.stands_in(id):
            version = self[id]
            assert version.weights
            self.evaluator.use(version.weights)
            for name in self.layout.names_of(gaps):
                checked_outputs(self.evaluator.reader, name)
            scores = self.passes.read(self.run_of(id), gaps, "Past: new data")
            self.known[id] = replace(version, evaluation=version.evaluation.with_results(gaps, scores))

    # Telling models apart

    def fits(self, id: str) -> bool:
        weights = self[id].weights
        return weights is not None and self.model.fits(weights)

    def stands_in(self, id: str) -> bool:
        """Whether a model's weights, loaded in the live one, still give its stored results."""
        weights = self[id].weights
        return weights is not None and self.fits(id) and self.behaves_as(id, weights)

    def behaves_as(self, id: str, weights: Weights) -> bool:
        """Whether the live model, with these weights, gives a known model's stored results in a replay."""
        for (other_id, other), passed in self._replays.items():
            if other_id == id and other.same_as(weights):
                return passed
        passed = self._replays[id, weights] = self._replay(id, weights)
        if passed:
            self.process.signatures[id] = self.signature
        return passed

    def _replay(self, id: str, weights: Weights) -> bool:
        evaluation = self[id].evaluation
        if not len(evaluation):
            return self._is_vouched_for(id)
        return self._gives(weights, evaluation)

    def _gives(self, weights: Weights, evaluation: Evaluation) -> bool:
        positions = replay_positions(evaluation.parts, replay_size(self.layout.total), self.rng(REPLAYING))
        indices = evaluation.indices_at(positions)
        stored = evaluation.at(positions)
        scores = self.evaluator.read(weights, evaluation.kind, indices)
        self.evaluator.require_same(stored.scores, scores, indices)
        now = replace(stored, kind=self.evaluator.reader.as_last_seen(evaluation.kind), scores=scores)
        return self.evaluator.gives(weights, stored, now)

    def _is_vouched_for(self, id: str) -> bool:
        """For a model that never ran a sample: whether the code is still that which its guide's results came from."""
        evaluation = self[id].evaluation
        never_ran = not (evaluation.full or len(evaluation.spare))
        return never_ran and self.guide is not None and self.stands_in(self.guide)

    def shows(self, candidate: Candidate, some: Evaluation) -> bool:
        """Whether a candidate's full pass gave, but for rounding, the results that another evaluation holds."""
        full = candidate.evaluation
        assert full is not None
        now = full if some.indices is None else full.at(some.indices)
        return self.evaluator.gives(candidate.weights, some, now)

    def same_code(self, id: str) -> bool:
        """Whether the live model seems to differ from a known one only in its weights. It replays only on doubt."""
        weights = self[id].weights
        if not (weights and weights.tensors and self.fits(id)):
            return False
        in_doubt = self.model.ranks.any(self.process.signatures.get(id) != self.signature)
        return not in_doubt or self.stands_in(id)

    def recognise(self, weights: Weights, preferred: Iterable[str]) -> str | None:
        """The known model that has these weights and that the live one behaves as, by a replay."""
        for id in self._with_fingerprint(weights, preferred):
            if self.behaves_as(id, weights):
                self.known[id] = replace(self[id], weights=self._stored(id, weights))
                return id
        return None

    def identify(self, candidate: Candidate, preferred: Iterable[str]) -> str | None:
        """The known model that a candidate is, by its full pass. One sample that really flips makes it another."""
        assert candidate.evaluation is not None
        full = candidate.evaluation
        for id in self._with_fingerprint(candidate.weights, preferred):
            stored = self[id].evaluation
            if not len(stored):
                if self._is_vouched_for(id):
                    return id
            elif self.shows(candidate, stored):
                now = full.scores if stored.indices is None else full.scores[stored.indices]
                if not stored.full or same_verdicts(stored.scores, now, min(stored.kind.epsilon, full.kind.epsilon)):
                    return id
        return None

    def _with_fingerprint(self, weights: Weights, preferred: Iterable[str]) -> list[str]:
        ids = dict.fromkeys([*preferred, *reversed(self.known)])
        return [id for id in ids if id in self.known and self[id].fingerprint == weights.fingerprint]

    # Measuring

    def inspect(self, candidate: Candidate, relatives: Iterable[str], names: list[str] | None = None) -> OutputKind:
        """Find how to read a candidate's outputs: from a relative with the same code, or by checks on `names`."""
        if candidate.kind is None:
            candidate.signature = self.signature
            if relative := next((id for id in relatives if self.same_code(id)), None):
                candidate.kind = self[relative].evaluation.kind
            else:
                self.evaluator.use(candidate.weights)
                candidate.kind = output_kind(self.evaluator.reader, names or list(self.layout.sizes)[:1])
        return candidate.kind

    def results(self, id: str, indices: np.ndarray, title: str) -> Scores:
        """The results of a known model that stands in: those that are stored, and the rest by running it."""
        stored = self[id].evaluation
        if len(missing := stored.lacking(indices)):
            stored = stored.with_results(missing, self.passes.read(self.run_of(id), missing, title))
        return stored.scores_at(indices)

    def run_of(self, id: str) -> Candidate:
        """What a known model has given in this step."""
        if id not in self._runs:
            weights = self[id].weights
            assert weights
            self._runs[id] = Candidate(weights, self[id].evaluation.kind)
        return self._runs[id]

    def recall(self, candidate: Candidate) -> None:
        """Give an inspected candidate what the last estimate has read, if model and samples are seen to be the same."""
        last = self.process.last_probed
        if candidate.evaluation is not None or self.model.ranks.any(not self._may_be(candidate, last)):
            return
        assert last
        results = last.evaluation
        assert results
        digests = self.evaluator.reader.digests(results.indices_at(np.arange(len(results))))
        same_samples = np.array_equal(digests, results.scores.digests) and (digests != UNKNOWN).all()
        if not self.model.ranks.any(not same_samples) and self._gives(candidate.weights, results):
            candidate.evaluation = replace(results, full=False)
            candidate.features = list(last.features)

    def _may_be(self, candidate: Candidate, earlier: Candidate | None) -> bool:
        """Whether nothing that can be seen tells the two apart, and the earlier has results that are worth a replay."""
        if earlier is None or earlier.evaluation is None or self.signature is None:
            return False
        return (
            earlier.signature == self.signature
            and earlier.kind == candidate.kind
            and earlier.weights.same_as(candidate.weights)
            and earlier.evaluation.layout == self.layout
            and len(earlier.evaluation) > 2 * REPLAY
        )

    def sample(self, candidate: Candidate) -> None:
        """See that an inspected candidate has enough results for a replay, on every data set."""
        known = candidate.evaluation
        if known is None or not (known.full or (len(known) >= REPLAY and all(known.parts.sizes.values()))):
            self.passes.read(candidate, replay_positions(self.layout, REPLAY, self.rng(REPLAYING)))

    def evaluate(self, candidate: Candidate) -> Evaluation:
        """Give an inspected candidate its full pass, which runs the samples that it has not run yet."""
        assert candidate.kind
        if not candidate.evaluated:
            self._pass_with_gradients(candidate)
            scores = self.passes.read_all(candidate)
            if self.guide:
                scores = scores.sharing(self[self.guide].evaluation.scores)
            candidate.evaluation = Evaluation(candidate.kind, self.layout, scores, indices=None, full=True)
            self._follow_full_pass(scores)
        assert candidate.evaluation is not None
        return candidate.evaluation

    def _pass_with_gradients(self, candidate: Candidate) -> None:
        """The paper's GradSum runs every sample, so it can be the full pass, if the labels are known beforehand."""
        assert candidate.kind
        method = self.process.method
        is_live = candidate.weights.same_as(self.evaluator.live)
        if not (method.differentiates_all and is_live and self.evaluator.trainable and self.guide):
            return
        known = self[self.guide].evaluation
        guide = Guide.of(known, self.layout.sizes, known.kind.classes)
        if len(guide) < self.layout.total:
            return
        with suppress(NotDifferentiable):
            accumulation = Accumulation(self.evaluator, method, candidate.weights, candidate.kind, guide)
            gradients, _, scores = accumulation.extend(None, 0, self.rng(DRAWING))
            candidate.forget()
            candidate.gradients = gradients if np.array_equal(scores.labels, guide.scores.labels) else None
            self.passes.keep(candidate, self.layout.indices(), scores)

    def add(self, id: str, candidate: Candidate) -> None:
        """Keep a candidate that has just been run, as a new model or with more results for a known one."""
        assert candidate.kind
        known = self.known.get(id)
        none = Evaluation.empty(candidate.kind, self.layout)
        evaluation = none if candidate.evaluation is None else candidate.evaluation
        gradients = candidate.gradients or (known.gradients if known else None)
        weights = self._stored(id, candidate.weights)
        self.known[id] = Version(id, weights.fingerprint, evaluation, weights, gradients)
        self._runs[id] = candidate
        self._replays = {key: passed for key, passed in self._replays.items() if key[0] != id}
        self._replays[id, weights] = True
        self.process.signatures[id] = self.signature

    def _stored(self, id: str, weights: Weights) -> Weights:
        """The known model's own copy of these weights if it has one, so that they are held and written once."""
        own = self[id].weights if id in self.known else None
        return own if own and own.same_as(weights) else weights

    def rerun(self, id: str, changed: int = 0) -> None:
        """Give a full pass to a known model that stands in. `changed` is noted in its evaluation."""
        candidate = self.run_of(id)
        candidate.evaluation = replace(self.evaluate(candidate), changed=changed)
        self.add(id, candidate)
