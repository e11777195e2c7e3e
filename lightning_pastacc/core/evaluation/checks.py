"""Finding how to read a model's outputs, and refusing those that cannot be measured."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from lightning_pastacc.core.evaluation.outputs import OutputKind, as_labels
from lightning_pastacc.core.evaluation.reader import Reader
from lightning_pastacc.core.evaluation.replay import INT8_EPSILON, REPLAY, scale_of
from lightning_pastacc.core.evaluation.scores import MAX_MARGIN, Scores

FEW = 16
INT8_SWING = 1.5  # how far int8 layers may move an output with its batch, relative to the typical output


def spread(span: slice, count: int = FEW) -> np.ndarray:
    """Indices from one end of the span to the other."""
    return np.unique(np.linspace(span.stop - 1, span.start, count).astype(int))


def output_kind(reader: Reader, names: Sequence[str]) -> OutputKind:
    """Find what kind of outputs the model has, and check them on these data sets."""
    found = [checked_outputs(reader, name) for name in names]
    outputs = torch.cat([each.outputs for each in found])
    is_int8 = reader.ranks.any(any(each.rounds_by_batch for each in found))
    kind = reader.as_last_seen(OutputKind(0, False, INT8_EPSILON if is_int8 else 0))
    if not reader.ranks.broadcast(bool(((outputs >= 0) & (outputs <= 1)).all())):
        return kind
    add_up = bool(((outputs.sum(1) - 1).abs() < 0.02).all())
    return replace(kind, probabilities=_is_probability(reader, kind) if outputs.shape[1] == 1 else add_up)


class Checked(NamedTuple):
    outputs: Tensor
    rounds_by_batch: bool  # as int8 layers do


def checked_outputs(reader: Reader, name: str) -> Checked:
    """Run one batch of a data set. Refuse outputs that differ between reads or, beyond rounding, between batches."""
    some = spread(reader.past.layout.spans[name], min(FEW, reader.past.sources[name].batch_size))
    ((first, targets),) = reader.outputs([some], careful=True)
    again, *alone = (outputs for outputs, _ in reader.outputs([some, some[:1], some[-1:]]))
    scale = scale_of(first.numpy())
    epsilon = reader.as_last_seen(OutputKind(0, False, 0)).epsilon
    tolerance = scale * max(32 * epsilon, 1e-3)
    widest = scale * INT8_SWING if reader.model.may_quantise else tolerance
    by_batch = _gap(first[[0, -1]], torch.cat(alone))
    with reader.ranks.together():
        as_labels(targets)
        if _gap(first, again) > tolerance / 10:
            raise ValueError(
                f"The same samples of {name!r} gave other outputs when read again, so a change would be "
                "partly chance. Remove random augmentation from the past, and dropout that ignores eval mode."
            )
        if by_batch > widest:
            raise ValueError(
                f"The output for a sample of {name!r} depends on the others in its batch. Mask padding or "
                "pad to a fixed length, and let BatchNorm keep running statistics."
            )
    return Checked(first, rounds_by_batch=by_batch > tolerance)


def _gap(a: Tensor, b: Tensor) -> float:
    return float((a - b).nan_to_num(0, 0, 0).abs().max())


def _is_probability(reader: Reader, as_logit: OutputKind) -> bool:
    """Whether a single output is a probability. The whole past is read only if a part of it leaves that open.

    A later read that meets a value outside [0, 1] overrules a yes.
    """
    layout = reader.past.layout
    for count in (REPLAY, layout.total):
        answer = _tells_probability(reader.read(spread(slice(0, layout.total), count), as_logit))
        if answer is not None:
            return answer
    raise ValueError(
        "The model's one output lies between 0 and 0.5 on the whole past, and could be a logit or a probability. "
        "Pass a predict that returns two columns: (0, logit), or (1 - p, p)."
    )


def _tells_probability(as_logit: Scores) -> bool | None:
    """What these results say, or `None`. The two readings differ only on values above 0 and up to 0.5.

    As in torchmetrics, values that all lie in [0, 1] are probabilities. That is in doubt only if all are small, as an
    untrained logit's may be, and also fit the labels better as logits. An untrained sigmoid gives about 0.5.
    """
    scores = as_logit[as_logit.scorable(2) & (as_logit.margins > -MAX_MARGIN)]
    values = np.where(scores.labels == 1, scores.margins, -scores.margins).round(20)
    if ((values < 0) | (values > 1)).any():
        return False
    if not values.any() or values.max() > 0.5 or np.median(values) > 0.25:
        return True
    return True if np.square(values - scores.labels).sum() <= np.square(expit(values) - scores.labels).sum() else None
