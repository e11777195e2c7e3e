"""Running the live model on past samples, shared among ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_pastacc.core.data.batches import Loader
from lightning_pastacc.core.data.past import Past
from lightning_pastacc.core.evaluation.metrics import scores_of
from lightning_pastacc.core.evaluation.outputs import (
    OutputKind,
    Predict,
    Squashes,
    as_labels,
    as_logits,
    check_shapes,
)
from lightning_pastacc.core.evaluation.replay import INT8_EPSILON, rounding
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.models.model import Model

Objective = Callable[[Tensor, Tensor], Tensor]  # from logits and labels to one value a sample
AddGradient = Callable[[int, dict[str, Tensor | None], float], None]


class NotDifferentiable(RuntimeError):
    """No gradient comes back through the model."""


class Batch(NamedTuple):
    """This rank's share of a run of samples. A rank with none runs a filler, which is not counted."""

    positions: np.ndarray  # among the indices that were asked for
    content: Any
    digests: np.ndarray  # one for each sample of the content


class Reader:
    """Reads samples at the past's running indices, which must ascend. `kind` says how to read the model's outputs."""

    def __init__(self, past: Past, model: Model, predict: Predict) -> None:
        self.past = past
        self.model = model
        self.predict = predict
        self.ranks = model.ranks
        self.loader = Loader(past)
        self._columns = 0  # of the latest outputs
        self._dtype = torch.float32

    def read(self, indices: np.ndarray, kind: OutputKind, title: str = "") -> Scores:
        """Run one forward pass for each sample."""
        collector = _Collector(len(indices), kind)
        with self.ranks.together():
            for batch in self._batches(indices, self.loader.cut(indices, self.ranks.world), title):
                collector.add(batch, *self._forward(batch.content, len(batch.digests)))
            collector.flush()
        return self._gather(collector)

    def gradients(
        self,
        indices: np.ndarray,
        kind: OutputKind,
        labels: np.ndarray,
        multipliers: np.ndarray,
        objective: Objective,
        names: Sequence[str],
        add: AddGradient,
        batch_size: int | None = None,
    ) -> Scores:
        """Run one backward pass for each single-class batch, and call `add(label, gradient, factor)`.

        Gradient × factor is that of Σ multiplier × objective. The factor is kept out of the backward pass so that
        half precision does not overflow. The forward passes are not wasted: their scores are returned.
        """
        by_class = np.split(labels.argsort(kind="stable"), np.unique(labels, return_counts=True)[1].cumsum()[:-1])
        runs = [own[run] for own in by_class for run in self.loader.cut(indices[own], self.ranks.world, batch_size)]
        collector = _Collector(len(indices), kind)

        def total(batch: Batch, label: int, factor: float) -> Tensor:
            logits = self._logits(batch, collector)[0]
            column = min(label, logits.shape[1] - 1)  # a model that has dropped the class is found out afterwards
            values = objective(logits, torch.full((len(logits),), column, device=logits.device))
            return (values * torch.from_numpy(multipliers[batch.positions] / factor).to(values)).sum()

        with self.ranks.together():
            for run, batch in zip(runs, self._batches(indices, runs, "GradSum"), strict=True):
                label = int(labels[run[0]])
                factor = 2.0 ** np.ceil(np.log2(multipliers[run].sum()))
                add(label, self._gradient(partial(total, batch, label, factor), names), factor)
            collector.flush()
        return self._gather(collector)

    def slopes(
        self, indices: np.ndarray, kind: OutputKind, objective: Objective, direction: Mapping[str, Tensor]
    ) -> tuple[np.ndarray, Scores]:
        """(each sample's derivative of the objective along `direction`, its scores), by forward mode."""
        collector = _Collector(len(indices), kind)
        slopes = torch.zeros(len(indices), dtype=torch.float64)

        def values(batch: Batch) -> Tensor:
            logits, targets = self._logits(batch, collector)
            return objective(logits, as_labels(targets)[: len(logits)])

        with self.ranks.together():
            for batch in self._batches(indices, self.loader.cut(indices, self.ranks.world)):
                slopes[batch.positions] = self.model.slope(partial(values, batch), direction).cpu().double()
            collector.flush()
        self.ranks.sum(slopes)
        return slopes.numpy(), self._gather(collector)

    def inspect(self) -> OutputKind:
        """Find what kind of outputs the model has, and refuse kinds that cannot be measured."""
        some = spread(slice(0, len(self.past)))
        some = some[self.loader.cut(some, 1)[0]]
        with self.ranks.together():
            ((content, _),) = self.ranks.in_step(self.loader.load([some]))
            with Squashes() as squashes:
                outputs, targets = self._forward(content, len(some))
            probabilities = squashes.made(outputs)
            as_labels(targets)
        return self.as_last_seen(OutputKind(0, probabilities, 0))

    def as_last_seen(self, kind: OutputKind) -> OutputKind:
        """The kind, with the classes and the precision of the latest outputs."""
        epsilon = max(torch.finfo(dtype).eps for dtype in (self.model.dtype, self._dtype))
        is_int8 = kind.epsilon == INT8_EPSILON and self.model.may_quantise
        return replace(kind, classes=max(2, self._columns), epsilon=INT8_EPSILON if is_int8 else epsilon)

    def check_repeatable(self, names: Sequence[str], kind: OutputKind) -> OutputKind:
        """Refuse outputs that are not the sample's own: the same on each read, and but for rounding in any batch.

        Returns the kind, with the rounding of int8 if the outputs show that.
        """
        for name in names:
            some = spread(self.past.layout.spans[name])[: self.past.sources[name].batch_size]
            plan = [some, some, some[:1], some[-1:]]
            with self.ranks.together():
                batches = zip(self.ranks.in_step(self.loader.load(plan)), plan, strict=True)
                first, again, *alone = (self._forward(batch[0], len(rows))[0].float().cpu() for batch, rows in batches)
                tolerance = rounding(first.numpy(), self.as_last_seen(kind).epsilon, self.model.device)
                if _gap(first, again) > tolerance / 10:
                    raise ValueError(
                        f"The same samples of {name!r} gave other outputs when read again, so a change would be "
                        "partly chance. Remove random augmentation from the past, and dropout that ignores eval mode."
                    )
                by_batch = _gap(first[[0, -1]], torch.cat(alone))
                if by_batch > tolerance and self.model.may_quantise:
                    kind = replace(kind, epsilon=INT8_EPSILON)
                    tolerance = rounding(first.numpy(), INT8_EPSILON, self.model.device)
                if by_batch > tolerance:
                    raise ValueError(
                        f"The output for a sample of {name!r} depends on the others in its batch. Mask padding or "
                        "pad to a fixed length, and let BatchNorm keep running statistics."
                    )
        return self.ranks.broadcast(kind)

    def _gradient(self, objective: Callable[[], Tensor], names: Sequence[str]) -> dict[str, Tensor | None]:
        if self.ranks.world > 1:  # one rank must not give up while the others go on
            return self.model.gradient(objective, names)
        try:
            gradient = self.model.gradient(objective, names)
        except RuntimeError as error:
            raise NotDifferentiable(f"the backward pass failed ({str(error).splitlines()[0].rstrip('.')})") from error
        if all(tensor is None for tensor in gradient.values()):
            raise NotDifferentiable("no gradient reaches the parameters that train")
        return gradient

    def _forward(self, content: Any, rows: int) -> tuple[Tensor, Tensor]:
        outputs, targets = check_shapes(self.model.run(self.predict, content), rows)
        self._columns = outputs.shape[1]
        self._dtype = outputs.dtype
        return outputs, targets

    def _logits(self, batch: Batch, collector: "_Collector") -> tuple[Tensor, Tensor]:
        """(differentiable logits without the filler, targets). The collector gets them too."""
        outputs, targets = self._forward(batch.content, len(batch.digests))
        collector.add(batch, outputs.detach(), targets)
        return as_logits(outputs, collector.kind.probabilities)[: len(batch.positions)], targets

    def _batches(self, indices: np.ndarray, runs: list[np.ndarray], title: str = "") -> Iterator[Batch]:
        shares = [run[self.ranks.rank :: self.ranks.world] for run in runs]
        plan = [indices[share if len(share) else run[:1]] for run, share in zip(runs, shares)]
        loaded: Any = self.ranks.in_step(self.loader.load(plan))
        if title and self.model.progress is not False:
            disable = False if self.model.progress else None
            loaded = tqdm(loaded, title, len(plan), leave=False, delay=1, unit="batch", disable=disable)
        return (Batch(share, *batch) for share, batch in zip(shares, loaded, strict=True))

    def _gather(self, collector: "_Collector") -> Scores:
        scores = collector.scores
        for column in (scores.labels, scores.margins, scores.rivals, scores.digests.view(np.int32)):
            self.ranks.sum(torch.from_numpy(column))
        return scores


def spread(span: slice) -> np.ndarray:
    """A few indices from one end of the span to the other."""
    return np.unique(np.linspace(span.start, span.stop - 1, 16).astype(int))


def _gap(a: Tensor, b: Tensor) -> float:
    return float((a - b).nan_to_num(0, 0, 0).abs().max())


class _Collector:
    """Turns outputs into `Scores` many batches at a time, since each turn waits for the device."""

    def __init__(self, size: int, kind: OutputKind) -> None:
        self.scores = Scores.zeros(size)
        self.kind = kind
        self.pending: list[tuple[np.ndarray, np.ndarray, Tensor, Tensor]] = []
        self.target_columns = 0

    def add(self, batch: Batch, outputs: Tensor, targets: Tensor) -> None:
        if len(self.pending) >= 64 or targets.shape[1] != self.target_columns:
            self.flush()
        self.target_columns = targets.shape[1]
        if len(batch.positions):
            own = outputs.clone()  # a view would keep its whole base alive
            self.pending.append((batch.positions, batch.digests, own, targets))

    def flush(self) -> None:
        if self.pending:
            positions, digests, outputs, targets = zip(*self.pending)
            logits = as_logits(torch.cat(outputs).cpu(), self.kind.probabilities)
            part = scores_of(logits, as_labels(torch.cat(targets).cpu()), np.concatenate(digests))
            where = np.concatenate(positions)
            for column, values in zip(self.scores.columns, part.columns):
                column[where] = values
            self.pending.clear()
