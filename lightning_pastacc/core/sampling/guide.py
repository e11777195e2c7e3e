"""The samples that have a vote in a comparison, with the stored results that steer a draw among them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from lightning_pastacc.core.data.slices import Layout, Slices
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.sampling.chance import beats_chance
from lightning_pastacc.core.sampling.strata import Strata

# Strata take time in proportion to the past, so they are made before training and found here after it.
_made: WeakKeyDictionary[Evaluation, dict[tuple[int, frozenset[str]], Guide]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Guide:
    """Some of an evaluation's results. A *position* counts among these samples, and an *index* in the whole past."""

    slices: Slices
    scores: Scores
    indices: np.ndarray | None  # `None` if they are the whole past
    ages: np.ndarray | None = None  # updates since each was read, if some results are only carried over

    @classmethod
    def of(cls, evaluation: Evaluation, names: Collection[str], classes: int) -> Guide:
        """Take the results on these data sets, for labels below `classes`."""
        made = _made.setdefault(evaluation, {})
        key = classes, frozenset(names)
        if key not in made:
            made[key] = cls._select(evaluation, *key)
        return made[key]

    @classmethod
    def _select(cls, evaluation: Evaluation, classes: int, names: frozenset[str]) -> Guide:
        parts = evaluation.parts
        votes = evaluation.scores.scorable(classes)
        for name in parts.sizes.keys() - names:
            votes[parts.spans[name]] = False
        counts = {name: int(np.count_nonzero(votes[span])) for name, span in parts.spans.items()}
        slices = Slices(evaluation.kind.classes, Layout({name: count for name, count in counts.items() if count}))
        if votes.all():
            return cls(slices, evaluation.scores, evaluation.indices)
        positions = np.flatnonzero(votes).astype(np.int32)
        return cls(slices, evaluation.scores[positions], evaluation.indices_at(positions))

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def sizes(self) -> dict[str, int]:
        return self.slices.datasets.sizes

    @cached_property
    def strata(self) -> Strata:
        return Strata.of(self.scores, self.slices, self.ages)

    @cached_property
    def stale_strata(self) -> Strata:
        """The strata for a later model, of which these results tell nothing for certain."""
        return replace(self.strata, age=np.ones_like(self.strata.age))

    @cached_property
    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.scores.labels, minlength=self.slices.classes)

    @cached_property
    def beats_chance(self) -> bool:
        return beats_chance(self.scores, self.slices.classes)

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.indices is None else self.indices[positions]

    def find(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(which of some running indices it has, their positions)."""
        if self.indices is None:
            return indices >= 0, indices[indices >= 0]
        positions = self.indices.searchsorted(indices).clip(max=len(self) - 1)
        found = self.indices[positions] == indices
        return found, positions[found]

    def pick(self, whole: Scores) -> Scores:
        """These samples' part of another model's scores on the whole past."""
        return whole if self.indices is None else whole[self.indices]
