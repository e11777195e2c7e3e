"""A sample's margin: its class's logit less the best other one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

LIMIT = 1e6


def rivals_of(logits: Tensor, labels: Tensor) -> Tensor:
    """The best class other than the label."""
    return logits.detach().scatter(1, labels[:, None], -torch.inf).argmax(1)


def lead(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    return (logits.gather(1, labels[:, None]) - logits.gather(1, rivals[:, None]))[:, 0]


@dataclass(frozen=True, eq=False)
class Reading:
    """How one model does on some samples, at 12 bytes each. A margin is positive exactly when the sample is right."""

    labels: np.ndarray
    margins: np.ndarray
    rivals: np.ndarray

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Reading":
        rivals = rivals_of(logits, labels)
        margins = lead(logits, labels, rivals).float().clamp(-LIMIT, LIMIT)
        # argmax gives a tie to the lower class, and a sample with a logit that is not finite is wrong
        margins = torch.where(logits.argmax(1) == labels, margins.clamp_min(1e-30), margins)
        margins = torch.where(logits.isfinite().all(1), margins, -LIMIT)
        return cls(labels.int().numpy(), margins.numpy(), rivals.int().numpy())

    @classmethod
    def zeros(cls, size: int) -> "Reading":
        return cls(np.zeros(size, np.int32), np.zeros(size, np.float32), np.zeros(size, np.int32))

    @classmethod
    def join(cls, parts: Sequence["Reading"]) -> "Reading":
        return cls(*(np.concatenate(column) for column in zip(*(part.columns for part in parts))))

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        return self.labels, self.margins, self.rivals

    @property
    def right(self) -> np.ndarray:
        return self.margins > 0

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> "Reading":
        return Reading(*(column[rows] for column in self.columns))
