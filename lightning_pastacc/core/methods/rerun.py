"""Running an earlier update's weights on data that came later, to learn what EF and the change would have been."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from lightning_pastacc.core.evaluation.backward import Objective, gradients, slopes
from lightning_pastacc.core.evaluation.evaluator import Evaluator
from lightning_pastacc.core.evaluation.outputs import OutputKind
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.sampling.guide import Guide


class Sums(NamedTuple):
    """Sums over some samples, for each class."""

    ef: np.ndarray
    gain: np.ndarray
    samples: np.ndarray


def gain_by_class(before: Scores, after: Scores, classes: int) -> np.ndarray:
    """How many more samples of each class are right."""
    was, now = (np.bincount(scores.labels[scores.right], minlength=classes) for scores in (before, after))
    return now - was


@dataclass(frozen=True)
class Rerun:
    """Reruns updates through the live model. Call it for the latest first: each starts where the one before ended."""

    evaluator: Evaluator
    objective: Objective
    kind: OutputKind
    guide: Guide
    _known: dict[tuple[str, tuple[str, ...]], Scores] = field(default_factory=dict)

    def __call__(self, before: Weights, after: Weights, datasets: tuple[str, ...]) -> Sums:
        positions = self.guide.slices.datasets.indices(datasets)
        indices = self.guide.indices_at(positions)
        stored = self.guide.scores[positions]
        new = self._known.get((after.fingerprint, datasets)) or self.evaluator.read(after, self.kind, indices)
        self.evaluator.require_same(stored, new, indices)
        ef, old = self._ef(before, after, indices, stored.labels)
        self._known[before.fingerprint, datasets] = old
        classes = self.kind.classes
        return Sums(np.nan_to_num(ef), gain_by_class(old, new, classes), np.bincount(old.labels, minlength=classes))

    def _ef(
        self, before: Weights, after: Weights, indices: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, Scores]:
        """(each class's EF, the scores before). With ΔW known, one forward-mode pass gives them all.

        Not every layer has a forward mode; then backward passes do.
        """
        reader = self.evaluator.reader
        changed = after.changed_from(before)
        moved = {name.replace("running_mean", part) for name in changed for part in ("weight", "bias")}
        names = [name for name in reader.model.parameters if name in moved]
        deltas = self.evaluator.difference(before, after, names)
        self.evaluator.use(before)
        try:
            each, scores = slopes(reader, indices, self.kind, self.objective, deltas)
            return np.bincount(labels, np.nan_to_num(each), self.kind.classes), scores
        except NotImplementedError:
            ef = torch.zeros(self.kind.classes, dtype=torch.float64)

            def add(label: int, gradient: dict[str, torch.Tensor | None], factor: float) -> None:
                products = (float((g.cpu() * deltas[name]).sum()) for name, g in gradient.items() if g is not None)
                ef[label] += factor * sum(products)

            scores = gradients(reader, indices, self.kind, labels, np.ones(len(indices)), self.objective, names, add)
            reader.ranks.sum(ef)
            return ef.numpy(), scores
