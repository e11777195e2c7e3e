"""From whatever a model returns for a batch to logits and labels."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Predict = Callable[[Any, Any], tuple[Tensor, Tensor]]

_PASS_PREDICT = "Pass predict=lambda module, batch: (logits, targets)."


def default_predict(module: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Serves `(x, y)` batches, and dict batches with `labels`."""
    if isinstance(batch, Mapping) and "labels" in batch:
        args, inputs, targets = (), {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    elif isinstance(batch, Sequence) and len(batch) == 2:
        args, inputs, targets = (batch[0],), {}, batch[1]  # type: ignore[assignment]
    else:
        held = f" with keys {list(batch)}" if isinstance(batch, Mapping) else ""
        raise TypeError(
            f"The default predict reads (x, y) batches and dicts with 'labels', "
            f"and cannot read this {type(batch).__name__}{held}. {_PASS_PREDICT}"
        )
    try:
        output = module(*args, **inputs)
    except (NotImplementedError, TypeError) as error:
        if not _has_forward(module):
            raise TypeError(
                f"{type(module).__name__} has no forward(). Define one that returns logits. Or: {_PASS_PREDICT}"
            ) from error
        if isinstance(error, TypeError):
            raise TypeError(f"The default predict could not call the model: {error}. {_PASS_PREDICT}") from error
        raise
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output), targets  # type: ignore[return-value]


def _has_forward(module: nn.Module) -> bool:
    owner = inspect.unwrap(type(module).forward).__qualname__
    return owner not in ("_forward_unimplemented", "LightningModule.forward")


def check_shapes(output: Any, rows: int) -> tuple[Tensor, Tensor]:
    """What `predict` returned, as (rows × columns) scores and (rows × columns) targets."""
    if not (isinstance(output, Sequence) and len(output) == 2 and all(isinstance(part, Tensor) for part in output)):
        got = [type(part).__name__ for part in output] if isinstance(output, tuple | list) else type(output).__name__
        raise TypeError(f"Logits and targets must be two tensors, but they are {got}. {_PASS_PREDICT}")
    scores, targets = output
    shapes = f"logits {tuple(scores.shape)} and targets {tuple(targets.shape)} for {rows} samples"
    if max(scores.ndim, targets.ndim) > 2 and scores.shape[2:].numel() * targets.shape[2:].numel() > 1:
        raise ValueError(f"Per-token and per-pixel targets are not supported: got {shapes}. Return one label a sample.")
    if rows > 1 and (scores.shape[:1], targets.shape[:1]) != ((rows,), (rows,)):
        raise ValueError(f"Need one row a sample (per-token targets are not supported): got {shapes}. {_PASS_PREDICT}")
    if not scores.is_floating_point():
        raise TypeError(f"The model returned {scores.dtype} values: margins need its logits. {_PASS_PREDICT}")
    return scores.reshape(rows, -1), targets.reshape(rows, -1)


def as_logits(scores: Tensor, probabilities: bool) -> Tensor:
    """Float32 or better, with a column for each class: a single score is class 1's, against class 0."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores if probabilities else torch.zeros_like(scores), scores], dim=1)
    return scores.clamp_min(1e-30).log() if probabilities else scores


def as_labels(targets: Tensor, classes: int) -> Tensor:
    """Class indices from indices or one-hot rows."""
    if targets.is_floating_point() and (targets != targets.round()).any():
        raise ValueError("Regression targets and soft labels are not supported. Each sample needs one class index.")
    targets = targets.long()
    if targets.shape[1] > 1:
        if targets.min() < 0 or targets.shape[1] != classes or (targets.sum(1) != 1).any():
            raise ValueError(
                "Multi-label targets are not supported. Each sample needs one class: an index, or one-hot."
            )
        return targets.argmax(1)
    low, high = (int(end) for end in targets.aminmax())
    if low < 0 or high >= classes:
        raise ValueError(
            f"The past has label {low if low < 0 else high}, outside the logits' range 0 to {classes - 1}. "
            "Number the classes from 0, and leave out unlabelled samples. Regression is not supported."
        )
    return targets[:, 0]


class Squashes(TorchFunctionMode):
    """Tells probabilities from logits, by noting what sigmoid and softmax return while the model runs.

    A single score's values cannot tell: logits can all lie in [0, 1] too, and the two have different thresholds.
    """

    def __init__(self) -> None:
        super().__init__()
        self.last: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("sigmoid", "sigmoid_", "expit", "softmax", "special_expit"):
            self.last = result
        return result

    def made(self, scores: Tensor) -> bool:
        """Whether `scores` are probabilities."""
        if not ((scores >= 0) & (scores <= 1)).all():
            return False
        if scores.shape[1] > 1:
            return bool(((scores.float().sum(1) - 1).abs() < 0.02).all())
        if self.last is None or torch.isin(scores.float(), self.last.float()).all():
            return self.last is not None
        raise ValueError(
            "The model's one output lies in [0, 1], and could be a logit or a probability. "
            "Pass a predict that returns two columns: (0, logit), or (1 - p, p)."
        )
