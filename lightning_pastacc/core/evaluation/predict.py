"""The default `predict`: finding the inputs and targets in a batch, and the logits in what the model returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

type Predict = Callable[[Any, Any], tuple[Any, Any]]

PASS_PREDICT = "Pass predict=lambda module, batch: (logits, targets)."
LABEL_KEYS = ("labels", "label")


def default_predict(module: Any, batch: Any, careful: bool = False) -> tuple[Any, Any]:
    """Return (logits, targets) for an `(x, y, ...)` batch, or a dict batch with `labels` or `label`.

    Of a tuple of outputs, the first is taken. With `careful`, a batch or a tuple that could be read otherwise is
    refused. That waits for the device, so it is asked of one batch from each data set.
    """
    args, kwargs, targets = _split(module, batch)
    further = (
        [item for item in batch[2:] if isinstance(item, Tensor)] if careful and isinstance(batch, Sequence) else []
    )
    if further and len(_parameters(module)) != 1:
        raise TypeError(f"The batch has {len(batch)} items, and the model may want more than the first. {PASS_PREDICT}")
    output = _call(module, args, kwargs)
    logits = _logits_in(output)
    if careful and isinstance(logits, Tensor) and isinstance(targets, Tensor):
        _check_further_items(further, targets, _classes(logits))
        if isinstance(output, tuple | list) and not hasattr(output, "logits"):
            _check_further_outputs(output, targets)
    return logits, targets


def _split(module: Any, batch: Any) -> tuple[list[Any], dict[str, Any], Any]:
    """(the model's positional arguments, its keyword arguments, the targets)."""
    if isinstance(batch, Sequence) and len(batch) >= 2:
        return [batch[0]], {}, batch[1]
    keys = [key for key in LABEL_KEYS if key in batch] if isinstance(batch, Mapping) else []
    if len(keys) != 1:
        held = f" with keys {list(batch)}" if isinstance(batch, Mapping) else ""
        raise TypeError(
            f"The default predict reads (x, y) batches, and dicts with either 'labels' or 'label'. "
            f"It cannot read this {type(batch).__name__}{held}. {PASS_PREDICT}"
        )
    inputs = {key: value for key, value in batch.items() if key != keys[0]}
    if len(inputs) == 1 and not _takes_by_name(module, *inputs):
        return list(inputs.values()), {}, batch[keys[0]]
    return [], inputs, batch[keys[0]]


def _parameters(module: Any) -> list[inspect.Parameter]:
    """Those of the model's forward. A built-in function has no signature, and gives none."""
    try:
        return list(inspect.signature(getattr(module, "forward", module)).parameters.values())
    except ValueError:
        return []


def _takes_by_name(module: Any, name: str) -> bool:
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in _parameters(module))


def _call(module: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return module(*args, **kwargs)
    except (NotImplementedError, TypeError) as error:
        if isinstance(module, nn.Module) and not _has_forward(module):
            raise TypeError(
                f"{type(module).__name__} has no forward(). Define one that returns logits. Or: {PASS_PREDICT}"
            ) from error
        if isinstance(error, TypeError):
            raise TypeError(f"The default predict could not call the model: {error}. {PASS_PREDICT}") from error
        raise


def _has_forward(module: nn.Module) -> bool:
    owner = getattr(inspect.unwrap(module.forward), "__qualname__", "")
    return owner not in ("_forward_unimplemented", "LightningModule.forward")


def _logits_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits")
    if hasattr(output, "logits"):
        return output.logits
    return output[0] if isinstance(output, tuple | list) and output else output


def _check_further_items(further: list[Tensor], targets: Tensor, classes: int) -> None:
    """Refuse a batch in which a later item could be the label, as in (x, domain, y) or (x, mask, y)."""
    for item in further:
        whole_numbers = item.dtype == targets.dtype or not item.is_floating_point()
        one_each = item.shape in (targets.shape, targets.shape[:1])
        if whole_numbers and one_each and torch.isin(item.cpu().long(), torch.arange(classes)).all():
            raise TypeError(f"The batch's second item and a later one could both be the label. {PASS_PREDICT}")


def _check_further_outputs(outputs: Sequence[Any], targets: Tensor) -> None:
    """Refuse a tuple in which a later output could be the logits: it has room for the labels, and is no wider."""
    needed = targets.shape[1] if targets.ndim == 2 and targets.shape[1] > 1 else int(targets.max()) + 1
    for place, other in enumerate(outputs[1:], 2):
        is_table = isinstance(other, Tensor) and other.is_floating_point() and 1 <= other.ndim <= 2
        if is_table and len(other) == len(targets) and needed <= _classes(other) <= _classes(outputs[0]):
            raise TypeError(f"The model's outputs 1 and {place} could both be the logits. {PASS_PREDICT}")


def _classes(logits: Tensor) -> int:
    return max(2, logits.shape[1:].numel())
