"""What is kept of one model's outputs for each sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_pastacc.core.data.digests import UNKNOWN

MAX_MARGIN = 1e6  # a sample that has no margin, as when its logits are NaN, gets minus this
UNLABELLED = -100  # the label of a sample that is left out, as in torch's losses


@dataclass(frozen=True, eq=False)
class Scores:
    """How one model does on some samples, at 16 bytes each.

    A sample's *margin* is its label's logit less that of its *rival*, the best other class. It is positive exactly
    when the sample is right.
    """

    labels: np.ndarray
    margins: np.ndarray
    rivals: np.ndarray
    digests: np.ndarray

    @classmethod
    def zeros(cls, size: int) -> Scores:
        return cls(*(np.zeros(size, dtype) for dtype in (np.int32, np.float32, np.int32, np.uint32)))

    @classmethod
    def join(cls, parts: Sequence[Scores]) -> Scores:
        return cls(*(np.concatenate(column) for column in zip(*(part.columns for part in parts))))

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        return self.labels, self.margins, self.rivals, self.digests

    @property
    def right(self) -> np.ndarray:
        return self.margins > 0

    def scorable(self, classes: int) -> np.ndarray:
        """For each sample, whether it has a label, and a model with so many classes has that one."""
        return (self.labels >= 0) & (self.labels < classes)

    def same_samples(self, other: Scores) -> np.ndarray:
        """For each position, whether both were taken on the same input and label, as far as their digests tell."""
        unknown = (self.digests == UNKNOWN) | (other.digests == UNKNOWN)
        return (self.labels == other.labels) & (unknown | (self.digests == other.digests))

    def put(self, positions: np.ndarray, part: Scores) -> None:
        """Fill in some of these scores while they are being made."""
        for column, values in zip(self.columns, part.columns):
            column[positions] = values

    def sharing(self, other: Scores) -> Scores:
        """The same scores, holding the other's labels and digests if those are equal."""
        same = np.array_equal(self.labels, other.labels) and np.array_equal(self.digests, other.digests)
        return replace(self, labels=other.labels, digests=other.digests) if same else self

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, positions: Any) -> Scores:
        return Scores(*(column[positions] for column in self.columns))
