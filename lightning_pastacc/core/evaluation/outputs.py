"""From whatever a model returns for a batch to logits and labels."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Predict = Callable[[Any, Any], tuple[Any, Any]]

_PASS_PREDICT = "Pass predict=lambda module, batch: (logits, targets)."


@dataclass(frozen=True)
class OutputKind:
    """How to read one model's outputs."""

    classes: int
    probabilities: bool  # whether the model returns these in place of logits
    epsilon: float  # the relative rounding error of the precision that it computes in


def default_predict(module: Any, batch: Any) -> tuple[Any, Any]:
    """Return (logits, targets) for an `(x, y)` batch, or a dict batch with `labels`."""
    if isinstance(batch, Mapping) and "labels" in batch:
        args = []
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        targets = batch["labels"]
    elif isinstance(batch, Sequence) and len(batch) == 2:
        args = [batch[0]]
        inputs = {}
        targets = batch[1]
    else:
        held = f" with keys {list(batch)}" if isinstance(batch, Mapping) else ""
        raise TypeError(
            f"The default predict reads (x, y) batches and dicts with 'labels', "
            f"and cannot read this {type(batch).__name__}{held}. {_PASS_PREDICT}"
        )
    try:
        output = module(*args, **inputs)
    except (NotImplementedError, TypeError) as error:
        if isinstance(module, nn.Module) and not _has_forward(module):
            raise TypeError(
                f"{type(module).__name__} has no forward(). Define one that returns logits. Or: {_PASS_PREDICT}"
            ) from error
        if isinstance(error, TypeError):
            raise TypeError(f"The default predict could not call the model: {error}. {_PASS_PREDICT}") from error
        raise
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    return logits, targets


def _has_forward(module: nn.Module) -> bool:
    owner = getattr(inspect.unwrap(module.forward), "__qualname__", "")
    return owner not in ("_forward_unimplemented", "LightningModule.forward")


def check_shapes(output: Any, rows: int) -> tuple[Tensor, Tensor]:
    """Turn what `predict` returned into (rows × columns) outputs and (rows × columns) targets."""
    is_pair = isinstance(output, Sequence) and len(output) == 2
    if not (is_pair and all(isinstance(part, Tensor | np.ndarray) for part in output)):
        got = [type(part).__name__ for part in output] if isinstance(output, tuple | list) else type(output).__name__
        raise TypeError(f"Logits and targets must be two tensors or arrays, but they are {got}. {_PASS_PREDICT}")
    outputs, targets = (part if isinstance(part, Tensor) else torch.tensor(part) for part in output)
    shapes = f"logits {tuple(outputs.shape)} and targets {tuple(targets.shape)} for {rows} samples"
    if max(outputs.ndim, targets.ndim) > 2 and outputs.shape[2:].numel() * targets.shape[2:].numel() > 1:
        raise ValueError(f"Per-token and per-pixel targets are not supported: got {shapes}. Return one label a sample.")
    if rows > 1 and (outputs.shape[:1], targets.shape[:1]) != ((rows,), (rows,)):
        raise ValueError(f"Need one row a sample (per-token targets are not supported): got {shapes}. {_PASS_PREDICT}")
    if not outputs.is_floating_point():
        raise TypeError(f"The model returned {outputs.dtype} values: margins need its logits. {_PASS_PREDICT}")
    return outputs.reshape(rows, -1), targets.reshape(rows, -1)


def as_logits(outputs: Tensor, probabilities: bool) -> Tensor:
    """Float32 or better, with a column for each class: a single output is class 1's, against class 0."""
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if outputs.shape[1] == 1:
        outputs = torch.cat([1 - outputs if probabilities else torch.zeros_like(outputs), outputs], dim=1)
    return outputs.clamp_min(1e-30).log() if probabilities else outputs


def as_labels(targets: Tensor) -> Tensor:
    """Turn indices or one-hot rows into class indices. They may lie beyond the classes that a model has."""
    if targets.is_floating_point() and (targets != targets.round()).any():
        raise ValueError("Regression targets and soft labels are not supported. Each sample needs one class index.")
    targets = targets.long()
    if targets.shape[1] > 1:
        if targets.min() < 0 or (targets.sum(1) != 1).any():
            raise ValueError(
                "Multi-label targets are not supported. Each sample needs one class: an index, or one-hot."
            )
        return targets.argmax(1)
    for label in map(int, targets.aminmax()):
        if not 0 <= label < 2**31:
            raise label_error(label, "outside the logits' range")
    return targets[:, 0]


def label_error(label: int, where: str) -> ValueError:
    return ValueError(
        f"The past has label {label}, {where}. "
        "Number the classes from 0, and leave out unlabelled samples. Regression is not supported."
    )


class Squashes(TorchFunctionMode):
    """Tells probabilities from logits, by noting what sigmoid and softmax return while the model runs.

    A single output's values cannot tell: logits can all lie in [0, 1] too, and the two have different thresholds.
    """

    def __init__(self) -> None:
        super().__init__()
        self.last: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("sigmoid", "sigmoid_", "expit", "softmax", "special_expit"):
            self.last = result
        return result

    def made(self, outputs: Tensor) -> bool:
        """Whether `outputs` are probabilities."""
        if not ((outputs >= 0) & (outputs <= 1)).all():
            return False
        if outputs.shape[1] > 1:
            return bool(((outputs.float().sum(1) - 1).abs() < 0.02).all())
        if self.last is None or torch.isin(outputs.float(), self.last.float()).all():
            return self.last is not None
        raise ValueError(
            "The model's one output lies in [0, 1], and could be a logit or a probability. "
            "Pass a predict that returns two columns: (0, logit), or (1 - p, p)."
        )
