"""Running candidates on the past, so that no sample runs twice under one."""

from dataclasses import replace

import numpy as np

from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.evaluator import Evaluator
from lightning_pastacc.core.evaluation.features import Head, Tap
from lightning_pastacc.core.evaluation.outputs import OutputKind
from lightning_pastacc.core.evaluation.replay import INT8_EPSILON
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.methods.method import Method
from lightning_pastacc.core.methods.scope import Scope, affordable

STRETCH = 2**20  # samples of a full pass at a time, which bounds its temporaries
FULL_PASS = "Past: full pass"


class Passes:
    """Adds results to inspected candidates, with the features that the method's GradSum will need."""

    def __init__(self, evaluator: Evaluator, method: Method) -> None:
        self.evaluator = evaluator
        self.method = method
        self.layout = evaluator.past.layout
        self.count = 0  # of the forward passes so far

    def read(self, candidate: Candidate, indices: np.ndarray, title: str = "", head: Head | None = None) -> Scores:
        """A candidate's results on some samples. It runs only those that it has not run yet."""
        while len(missing := indices if candidate.evaluation is None else candidate.evaluation.lacking(indices)):
            self._run(candidate, missing, title, head)
        return Scores.zeros(0) if candidate.evaluation is None else candidate.evaluation.scores_at(indices)

    def read_all(self, candidate: Candidate) -> Scores:
        """A candidate's results on the whole past."""
        assert candidate.kind
        total = self.layout.total
        if candidate.kind.epsilon == INT8_EPSILON:  # its results depend on the batch, so the loader's must be used
            candidate.forget()
            return self.read(candidate, self.layout.indices(), FULL_PASS)
        scores = Scores.zeros(total)
        starts = range(0, total, STRETCH)
        for number, start in enumerate(starts, 1):
            indices = np.arange(start, min(start + STRETCH, total), dtype=np.int32)
            stretch = replace(candidate)
            title = f"{FULL_PASS}, {number} of {len(starts)}" if len(starts) > 1 else FULL_PASS
            part = self.read(stretch, indices, title)
            assert stretch.kind
            if not self._take_kind(candidate, stretch.kind):
                return self.read_all(candidate)
            scores.put(indices, part)
        return scores

    def scope(self, kind: OutputKind, samples: int) -> Scope:
        """What GradSum covers for a model with the live one's layers, which has run on so many samples."""
        trainable = self.evaluator.trainable
        shapes = self.evaluator.live.tensors
        trained = {name: shapes[name].numel() for name in trainable}
        parameters = sum(tensor.numel() for tensor in shapes.values())
        head = Head.of(self.evaluator.model, trainable, kind.classes)
        return self.method.scope(affordable(trained, parameters, kind.classes, samples, head))

    def _run(self, candidate: Candidate, indices: np.ndarray, title: str, head: Head | None = None) -> None:
        """Add results to a candidate, with the features of this `head` or of that which its GradSum will cover."""
        assert candidate.kind
        self.evaluator.use(candidate.weights)
        head = head or self.scope(candidate.kind, self.layout.total).head
        tap = Tap(head, indices, self.layout.total) if head else None
        scores = self.evaluator.read(candidate.weights, candidate.kind, indices, title, tap)
        self.count += len(indices)
        if tap:
            candidate.features.append(tap.features(self.evaluator.model))
        self.keep(candidate, indices, scores)

    def keep(self, candidate: Candidate, indices: np.ndarray, scores: Scores) -> None:
        """Add the results of the latest read to a candidate."""
        assert candidate.kind
        if self._take_kind(candidate, self.evaluator.reader.as_last_seen(candidate.kind)):
            so_far = candidate.evaluation or Evaluation.empty(candidate.kind, self.layout)
            candidate.evaluation = replace(so_far, kind=candidate.kind).with_results(indices, scores)

    def _take_kind(self, candidate: Candidate, seen: OutputKind) -> bool:
        """Returns whether its results stand. They do not if what were taken for probabilities are logits."""
        assert candidate.kind
        results_stand = seen.probabilities == candidate.kind.probabilities
        candidate.kind = seen
        if not results_stand:
            candidate.forget()
        return results_stand
