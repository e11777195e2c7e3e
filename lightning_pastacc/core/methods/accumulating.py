"""Taking GradSum for one model: making room for it, and adding samples up."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.evaluation.backward import gradients
from lightning_pastacc.core.evaluation.evaluator import Evaluator
from lightning_pastacc.core.evaluation.outputs import OutputKind
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.methods.gradients import Accumulator, Gradients
from lightning_pastacc.core.methods.method import Method
from lightning_pastacc.core.methods.sketch import Sketch
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.sampling.guide import Guide

# A sketch's scales come from this many classes, and this many samples of each.
SCALE_CLASSES = 32
SCALE_SAMPLES = 32


@dataclass(frozen=True)
class Accumulation:
    """Takes a method's GradSum under `weights`, on the guide's samples."""

    evaluator: Evaluator
    method: Method
    weights: Weights
    kind: OutputKind
    guide: Guide

    def extend(
        self, old: Gradients | None, draws: int, rng: np.random.Generator
    ) -> tuple[Gradients, np.ndarray, Scores]:
        """Add the data sets that `old` lacks to a copy of it. Returns (the copy, the positions run, their scores)."""
        into = old.copy() if old else self._empty()
        added = self.guide.slices.datasets.indices(self.guide.sizes.keys() - into.datasets.keys())
        draw = self.method.draw(self.guide.scores, added, into.bandwidth, draws, rng)
        labels = self.guide.scores.labels[draw.positions]
        model = self.evaluator.model
        if model.ranks.rank:  # what it held must enter the sum across ranks once
            into.rows.zero_()
        accumulator = Accumulator(into, model.device)
        self.evaluator.use(self.weights)
        scores = gradients(
            self.evaluator.reader,
            self.guide.indices_at(draw.positions),
            self.kind,
            labels,
            draw.multipliers,
            self.method.objective,
            list(into.parameters),
            accumulator.add,
            draw.batch_size,
        )
        accumulator.flush()
        model.ranks.sum(into.rows)
        into.mass[:] += np.bincount(into.labels.searchsorted(labels), draw.multipliers, len(into.labels))
        return replace(into, datasets=self.guide.sizes), draw.positions, scores

    def _empty(self) -> Gradients:
        """Dense rows of zeros, or a sketch if they would pass the method's `max_bytes`."""
        tensors = {name: self.weights.tensors[name] for name in self.evaluator.trainable}
        sizes = {name: tensor.numel() for name, tensor in tensors.items()}
        labels = np.flatnonzero(self.guide.class_sizes)
        dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors.values()) else torch.float32
        width = sum(sizes.values())
        sketch = None
        if width * dtype.itemsize * len(labels) > self.method.max_bytes:
            dtype = torch.bfloat16  # twice the columns gain far more than the rounding loses
            width = max(1, self.method.max_bytes // dtype.itemsize // len(labels))
            sketch = Sketch.of(self._squared_gradients(tensors, labels), width)
        rows = torch.zeros(len(labels), width, dtype=dtype)
        bandwidth = self.method.bandwidth(self.guide.scores)
        return Gradients(self.method.recipe, bandwidth, {}, sizes, labels, np.zeros(len(labels)), rows, sketch)

    def _squared_gradients(self, tensors: dict[str, Tensor], present: np.ndarray) -> dict[str, Tensor]:
        """Each parameter's squared gradient, summed over a few samples of a few classes."""
        squares = {name: torch.zeros(tensor.shape, dtype=torch.float32) for name, tensor in tensors.items()}

        def add(label: int, gradient: dict[str, Tensor | None], factor: float) -> None:
            for name, tensor in gradient.items():
                if tensor is not None:
                    squares[name] += tensor.to_dense().float().square().cpu()

        labels = self.guide.scores.labels
        chosen = present[:: 1 + len(present) // SCALE_CLASSES]
        positions = np.sort(np.concatenate([np.flatnonzero(labels == label)[:SCALE_SAMPLES] for label in chosen]))
        indices = self.guide.indices_at(positions)
        self.evaluator.use(self.weights)
        reader = self.evaluator.reader
        gradients(
            reader,
            indices,
            self.kind,
            labels[positions],
            np.ones(len(indices)),
            self.method.objective,
            list(squares),
            add,
        )
        for square in squares.values():
            self.evaluator.model.ranks.sum(square)
        return squares
