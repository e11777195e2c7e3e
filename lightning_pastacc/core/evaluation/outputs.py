"""From whatever a model returns for a batch to logits and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.evaluation.predict import PASS_PREDICT
from lightning_pastacc.core.evaluation.scores import UNLABELLED

TINY = 1e-30
HUGE = 1e30


@dataclass(frozen=True)
class OutputKind:
    """How to read one model's outputs."""

    classes: int
    probabilities: bool  # whether the model returns these in place of logits
    epsilon: float  # the relative rounding error of the precision that it computes in


def check_shapes(output: Any, rows: int) -> tuple[Tensor, Tensor]:
    """Turn what `predict` returned into (rows × columns) outputs and (rows × columns) targets."""
    is_pair = isinstance(output, Sequence) and len(output) == 2
    if not (is_pair and all(isinstance(part, Tensor | np.ndarray) for part in output)):
        got = [type(part).__name__ for part in output] if isinstance(output, tuple | list) else type(output).__name__
        raise TypeError(f"Logits and targets must be two tensors or arrays, but they are {got}. {PASS_PREDICT}")
    outputs, targets = (part if isinstance(part, Tensor) else torch.tensor(part) for part in output)
    shapes = f"logits {tuple(outputs.shape)} and targets {tuple(targets.shape)} for {rows} samples"
    if max(outputs.ndim, targets.ndim) > 2 and outputs.shape[2:].numel() * targets.shape[2:].numel() > 1:
        raise ValueError(f"Per-token and per-pixel targets are not supported: got {shapes}. Return one label a sample.")
    if rows > 1 and (outputs.shape[:1], targets.shape[:1]) != ((rows,), (rows,)):
        raise ValueError(f"Need one row a sample (per-token targets are not supported): got {shapes}. {PASS_PREDICT}")
    if not outputs.is_floating_point():
        raise TypeError(f"The model returned {outputs.dtype} values: margins need its logits. {PASS_PREDICT}")
    return outputs.reshape(rows, -1), targets.reshape(rows, -1)


def as_logits(outputs: Tensor, probabilities: bool) -> Tensor:
    """Float32 or better, with a column for each class: a single output is class 1's, against class 0.

    Infinities become large numbers, so that margins exist. The order within a row stays as it was.
    """
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if outputs.shape[1] == 1:
        outputs = torch.cat([1 - outputs if probabilities else torch.zeros_like(outputs), outputs], dim=1)
    if probabilities:
        outputs = outputs.clamp_min(TINY).log() + outputs.clamp_max(0)
    return outputs.clamp(-HUGE, HUGE)


def as_labels(targets: Tensor) -> Tensor:
    """Turn indices or one-hot rows into class indices. They may be `UNLABELLED`, or beyond a model's classes."""
    if targets.is_floating_point() and (targets != targets.round()).any():
        raise ValueError("Regression targets and soft labels are not supported. Each sample needs one class index.")
    targets = targets.long()
    if targets.shape[1] > 1:
        if targets.min() < 0 or (targets.sum(1) != 1).any():
            raise ValueError(
                "Multi-label targets are not supported. Each sample needs one class: an index, or one-hot."
            )
        return targets.argmax(1)
    for label in map(int, targets.where(targets != UNLABELLED, 0).aminmax()):
        if not 0 <= label < 2**31:
            raise label_error(label, "outside the logits' range")
    return targets[:, 0]


def label_error(label: int, where: str) -> ValueError:
    return ValueError(
        f"The past has label {label}, {where}. "
        f"Number the classes from 0, and give unlabelled samples {UNLABELLED}. Regression is not supported."
    )
