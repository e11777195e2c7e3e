"""One model's results on the past, as it really behaved."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lightning_pastacc.core.data.slices import Layout
from lightning_pastacc.core.evaluation.outputs import OutputKind, label_error
from lightning_pastacc.core.evaluation.replay import KEPT, REPLAY_EACH
from lightning_pastacc.core.evaluation.scores import Scores


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The scores of the samples at `indices`, which ascend in `layout`.

    A `full` evaluation came from a pass over the whole past. It has gaps where samples have been edited or added
    since. Any other holds the samples that a probe has read, or a few of them to recognise the model by.
    """

    kind: OutputKind
    layout: Layout
    scores: Scores
    indices: np.ndarray | None  # `None` for every sample
    full: bool = False
    changed: int = 0  # how many samples of its data sets have been edited or appended since the pass
    spare: Scores = field(default_factory=lambda: Scores.zeros(0))  # of samples that have gone, and may come back

    @classmethod
    def empty(cls, kind: OutputKind, layout: Layout | None = None) -> Evaluation:
        return cls(kind, layout or Layout({}), Scores.zeros(0), np.empty(0, np.int32))

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def has_gaps(self) -> bool:
        return len(self) < self.layout.total

    @cached_property
    def parts(self) -> Layout:
        """Where each data set lies in `scores`."""
        if self.indices is None:
            return self.layout
        counts = np.diff(self.indices.searchsorted(self.layout.offsets))
        return Layout(dict(zip(self.layout.sizes, counts.tolist())))

    @cached_property
    def highest_labels(self) -> dict[str, int]:
        """For each data set that it has results on."""
        labels = self.scores.labels
        return {name: int(labels[span].max()) for name, span in self.parts.spans.items() if self.parts.sizes[name]}

    @cached_property
    def accuracies(self) -> dict[str, float]:
        """For each data set, on the samples that it has results on and classes for."""
        parts = ((name, self.scores[span]) for name, span in self.parts.spans.items())
        counts = ((name, part.right.sum(), part.scorable(self.kind.classes).sum()) for name, part in parts)
        return {name: float(right / scorable) for name, right, scorable in counts if scorable}

    @cached_property
    def unlabelled(self) -> int:
        return int(np.count_nonzero(self.scores.labels < 0))

    def require_scorable(self) -> None:
        """Refuse a model that lacks a class of every data set."""
        if max(self.highest_labels.values()) < 0:
            raise ValueError("No sample of the past has a label. Give it labelled test data.")
        if min(label for label in self.highest_labels.values() if label >= 0) >= self.kind.classes:
            where = f"outside the logits' range 0 to {self.kind.classes - 1}"
            raise label_error(max(self.highest_labels.values()), where)

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        """The running indices of these positions in `scores`."""
        return positions if self.indices is None else self.indices[positions]

    def rows(self, name: str) -> np.ndarray:
        """The rows of one data set that it has results on."""
        span = self.parts.spans[name]
        return self.indices_at(np.arange(span.start, span.stop, dtype=np.int32)) - self.layout.spans[name].start

    def gaps(self, names: Collection[str] | None = None) -> np.ndarray:
        """The running indices that it has no result for, in these data sets or in all."""
        if self.indices is None:
            return np.empty(0, np.int32)
        incomplete = {name for name, size in self.layout.sizes.items() if self.parts.sizes[name] < size}
        return self.lacking(self.layout.indices(incomplete if names is None else incomplete & set(names)))

    def lacking(self, indices: np.ndarray) -> np.ndarray:
        """Those of some running indices that it has no result for."""
        if self.indices is None or not len(self):
            return indices[:0] if len(self) else indices
        return indices[np.isin(indices, self.indices, assume_unique=True, invert=True)]

    def scores_at(self, indices: np.ndarray) -> Scores:
        """The results for running indices that it has."""
        return self.scores[indices if self.indices is None else self.indices.searchsorted(indices)]

    def with_results(self, indices: np.ndarray, scores: Scores) -> Evaluation:
        """The evaluation with some of its gaps filled. The indices ascend."""
        assert self.indices is not None
        places = indices.searchsorted(self.indices)
        whole = len(self) + len(indices) == self.layout.total
        if len(self):
            scores = Scores(*(np.insert(new, places, old) for new, old in zip(scores.columns, self.scores.columns)))
        merged = None if whole else np.insert(indices.astype(np.int32), places, self.indices)
        return replace(self, scores=scores, indices=merged)

    def with_parts(self, layout: Layout, new: dict[str, tuple[np.ndarray, Scores]]) -> Evaluation:
        """The evaluation in another layout, with `new` (rows, scores) in place of what it has on some data sets."""
        indices = [np.empty(0, np.int32)]
        scores = [Scores.zeros(0)]
        for name, span in layout.spans.items():
            if name in new or name in self.layout.sizes:
                rows, part = new.get(name) or (self.rows(name), self.scores[self.parts.spans[name]])
                indices.append(rows.astype(np.int32) + span.start)
                scores.append(part)
        whole = sum(map(len, scores)) == layout.total
        return replace(
            self, layout=layout, scores=Scores.join(scores), indices=None if whole else np.concatenate(indices)
        )

    def without(self, name: str) -> Evaluation:
        """The evaluation once a data set is retired. Its results are kept as spares, in case it is added again."""
        if name not in self.layout.sizes:
            return self
        rest = Layout({key: size for key, size in self.layout.sizes.items() if key != name})
        spare = Scores.join([self.spare, self.scores[self.parts.spans[name]]])
        return replace(self.with_parts(rest, {}), spare=spare)

    def thinned(self) -> Evaluation:
        """Enough of it to recognise the model by: about `KEPT` samples evenly spaced, and a few of each data set."""
        if len(self) <= KEPT + REPLAY_EACH * len(self.layout.sizes):
            return self
        firsts = (np.arange(span.start, span.stop)[:REPLAY_EACH] for span in self.parts.spans.values())
        return self.at(np.union1d(np.arange(0, len(self), 1 + len(self) // KEPT), np.concatenate(list(firsts))))

    def at(self, positions: np.ndarray) -> Evaluation:
        """The part at these ascending positions in `scores`."""
        return Evaluation(self.kind, self.layout, self.scores[positions], self.indices_at(positions))
