"""Running the model on past samples, shared among ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_pastacc.core.backend import Backend
from lightning_pastacc.core.loading import Loader
from lightning_pastacc.core.margins import Reading
from lightning_pastacc.core.outputs import Predict, Squashes, as_labels, as_logits, check_shapes
from lightning_pastacc.core.past import Past

Score = Callable[[Tensor, Tensor], Tensor]


class Reader:
    """Indices are the past's running indices, ascending. `probabilities` says what the model's outputs are."""

    def __init__(self, past: Past, backend: Backend, predict: Predict) -> None:
        self.past, self.backend, self.predict = past, backend, predict
        self.ranks = backend.ranks
        self.loader = Loader(past)
        self.probabilities = False
        self._dtype = torch.float32  # of the latest outputs

    def read(self, indices: np.ndarray, title: str = "") -> Reading:
        """One forward pass for each sample."""
        collector = _Collector(len(indices), self.probabilities)
        with self.ranks.together():
            for mine, batch, rows in self._batches(indices, self.loader.cut(indices, self.ranks.world), title):
                collector.add(mine, *self._forward(batch, rows))
            collector.flush()
        return self._gather(collector)

    def gradients(
        self,
        indices: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        score: Score,
        names: Sequence[str],
        add: Callable[[int, dict[str, Tensor | None], float], None],
        most: int | None = None,
    ) -> Reading:
        """One backward pass for each single-class batch, calling `add(label, gradient, factor)`.

        Gradient × factor is that of Σ weight × score. The factor is kept out of the backward pass so that half
        precision does not overflow. The forward passes are not wasted: their reading is returned.
        """
        by_class = np.split(labels.argsort(kind="stable"), np.unique(labels, return_counts=True)[1].cumsum()[:-1])
        runs = [own[run] for own in by_class for run in self.loader.cut(indices[own], self.ranks.world, most)]
        collector = _Collector(len(indices), self.probabilities)

        def objective(mine: np.ndarray, batch: Any, rows: int, label: int, factor: float) -> Tensor:
            scores, targets = self._forward(batch, rows)
            collector.add(mine, scores.detach(), targets)
            logits = as_logits(scores, self.probabilities)[: len(mine)]
            values = score(logits, torch.full((len(mine),), label, device=logits.device))
            return (values * torch.from_numpy(weights[mine] / factor).to(values)).sum()

        with self.ranks.together():
            for run, (mine, batch, rows) in zip(runs, self._batches(indices, runs, "GradSum"), strict=True):
                label, factor = int(labels[run[0]]), 2.0 ** np.ceil(np.log2(weights[run].sum()))
                add(label, self.backend.gradient(partial(objective, mine, batch, rows, label, factor), names), factor)
            collector.flush()
        return self._gather(collector)

    def slopes(self, indices: np.ndarray, score: Score, direction: Mapping[str, Tensor]) -> tuple[np.ndarray, Reading]:
        """Each sample's derivative of its score along `direction`, by forward-mode differentiation."""
        collector, slopes = _Collector(len(indices), self.probabilities), torch.zeros(len(indices), dtype=torch.float64)

        def objective(mine: np.ndarray, batch: Any, rows: int) -> Tensor:
            scores, targets = self._forward(batch, rows)
            collector.add(mine, scores.detach(), targets)
            logits = as_logits(scores, self.probabilities)
            return score(logits, as_labels(targets, logits.shape[1]))[: len(mine)]

        with self.ranks.together():
            for mine, batch, rows in self._batches(indices, self.loader.cut(indices, self.ranks.world)):
                slopes[mine] = self.backend.slope(partial(objective, mine, batch, rows), direction).cpu().double()
            collector.flush()
        self.ranks.sum(slopes)
        return slopes.numpy(), self._gather(collector)

    def inspect(self) -> int:
        """Note what kind of outputs the model has, refuse kinds that we cannot measure, and return their classes."""
        some = _spread(0, len(self.past))
        some = some[self.loader.cut(some, 1)[0]]
        with self.ranks.together():
            (batch,) = self.ranks.in_step(self.loader.load([some]))
            with Squashes() as squashes:
                scores, targets = self._forward(batch, len(some))
            self.probabilities = squashes.made(scores)
            classes = as_logits(scores, self.probabilities).shape[1]
            as_labels(targets, classes)
        return classes

    def check_repeatable(self, names: Sequence[str]) -> None:
        """A margin must be the sample's own: the same on each read, and in any batch."""
        for name, start, stop in zip(self.past.sizes, self.past.offsets, self.past.offsets[1:]):
            if name not in names:
                continue
            some = _spread(start, stop)[: self.past.sources[name].batch_size]
            plan = [some, some, some[:1], some[-1:]]
            with self.ranks.together():
                batches = zip(self.ranks.in_step(self.loader.load(plan)), plan, strict=True)
                first, again, *alone = (self._forward(batch, len(rows))[0] for batch, rows in batches)
                if _gap(first, again) > self.rounding(first) / 10:
                    raise ValueError(
                        f"The same samples of {name!r} gave other outputs when read again, so a change would be "
                        "partly chance. Remove random augmentation from the past, and dropout that ignores eval mode."
                    )
                if _gap(first[[0, -1]], torch.cat(alone)) > self.rounding(first):
                    raise ValueError(
                        f"The output for a sample of {name!r} depends on the others in its batch. Mask padding or "
                        "pad to a fixed length, and let BatchNorm keep running statistics."
                    )

    def rounding(self, values: Tensor) -> float:
        """How far rounding, which differs with a batch's shape, may move such values. GPUs may use TF32."""
        eps = max(torch.finfo(dtype).eps for dtype in (self.backend.dtype, self._dtype))
        relative = max(16 * eps, 1e-3 if self.backend.device.type == "cpu" else 1e-2)
        return relative * max(float(values.float().nan_to_num(0, 0, 0).abs().mean()), 0.1)

    def _forward(self, batch: Any, rows: int) -> tuple[Tensor, Tensor]:
        scores, targets = check_shapes(self.backend.run(self.predict, batch), rows)
        self._dtype = scores.dtype
        return scores, targets

    def _batches(
        self, indices: np.ndarray, runs: list[np.ndarray], title: str = ""
    ) -> Iterator[tuple[np.ndarray, Any, int]]:
        """(this rank's positions, their batch, its length). A rank with none runs a filler, which is not counted."""
        shares = [run[self.ranks.rank :: self.ranks.world] for run in runs]
        plan = [indices[share if len(share) else run[:1]] for run, share in zip(runs, shares)]
        batches: Any = self.ranks.in_step(self.loader.load(plan))
        if title and self.backend.progress is not False:
            disable = False if self.backend.progress else None
            batches = tqdm(batches, title, len(plan), leave=False, delay=1, unit="batch", disable=disable)
        return zip(shares, batches, map(len, plan), strict=True)

    def _gather(self, collector: "_Collector") -> Reading:
        for column in collector.reading.columns:
            self.ranks.sum(torch.from_numpy(column))
        return collector.reading


def _gap(a: Tensor, b: Tensor) -> float:
    return float((a.float() - b.float()).nan_to_num(0, 0, 0).abs().max())


def _spread(start: int, stop: int) -> np.ndarray:
    return np.unique(np.linspace(start, stop - 1, 16).astype(int))


class _Collector:
    """Turns outputs into a `Reading` many batches at a time: each turn waits for the device."""

    def __init__(self, size: int, probabilities: bool) -> None:
        self.reading, self.probabilities = Reading.zeros(size), probabilities
        self.pending: list[tuple[np.ndarray, Tensor, Tensor]] = []

    def add(self, positions: np.ndarray, scores: Tensor, targets: Tensor) -> None:
        if self.pending and (len(self.pending) >= 64 or targets.shape[1] != self.pending[0][2].shape[1]):
            self.flush()
        if len(positions):
            self.pending.append((positions, scores.clone(), targets))  # a view would keep its whole base alive

    def flush(self) -> None:
        if self.pending:
            positions, scores, targets = zip(*self.pending)
            logits = as_logits(torch.cat(scores).cpu(), self.probabilities)
            part = Reading.of(logits, as_labels(torch.cat(targets).cpu(), logits.shape[1]))
            for column, values in zip(self.reading.columns, part.columns):
                column[np.concatenate(positions)] = values
            self.pending.clear()
