"""Taking a baseline's GradSum: which samples, with which weights, and adding them up."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.gradients import Accumulator, Gradients
from lightning_pastacc.core.margins import Reading
from lightning_pastacc.core.measuring import Measurer, same_labels
from lightning_pastacc.core.sampling import allocate, systematic

DRAW_BATCH = 64  # a batch size that fits for testing may not fit for a backward pass
PILOT_CLASSES, PILOT_SAMPLES = 32, 32


def has_gradients(measurer: Measurer, base: Baseline) -> bool:
    """Whether it holds this method's GradSum, for every class and every parameter that trains."""
    labels = np.flatnonzero(base.class_sizes)
    return base.recipe == measurer.method.recipe and bool(
        base.gradients and base.gradients.covers(measurer.trainable, labels)
    )


def completed(measurer: Measurer, base: Baseline, rng: np.random.Generator) -> Baseline:
    if not has_gradients(measurer, base):
        base = with_empty_gradients(measurer, base)
        accumulate(measurer, base, measurer.past.indices(list(base.sizes)), rng)
    return base


def with_empty_gradients(measurer: Measurer, base: Baseline) -> Baseline:
    tensors = {name: base.weights.tensors[name] for name in measurer.trainable}
    labels, method = np.flatnonzero(base.class_sizes), measurer.method
    gradients = Gradients.zeros(tensors, labels, method.max_bytes, lambda: _pilot(measurer, base, labels))
    return replace(
        base, gradients=gradients, recipe=method.recipe, bandwidth=_bandwidth(base) if method.draws else None
    )


def _bandwidth(base: Baseline) -> float:
    return max(float(np.quantile(np.abs(base.reading.margins), 0.1, overwrite_input=True)), 1e-6)


def accumulate(measurer: Measurer, base: Baseline, indices: np.ndarray, rng: np.random.Generator) -> Reading:
    """Add these samples to the GradSum of a baseline that is still being built. Returns those that were run."""
    into, method, ranks = base.gradients, measurer.method, measurer.backend.ranks
    assert into is not None
    if method.draws:
        (indices, weights), most = _near_boundary(base, indices, method.draws, rng), DRAW_BATCH
    else:
        weights, most = np.ones(len(indices)), None
    if ranks.rank:  # what it held must enter the sum across ranks once
        into.rows.zero_()
    measurer.use(base.weights)
    accumulator, labels = Accumulator(into, measurer.backend.device), base.reading.labels[indices]
    reading = measurer.reader.gradients(indices, labels, weights, method.score, list(into.sizes), accumulator.add, most)
    accumulator.flush()
    ranks.sum(into.rows)
    into.mass[:] += np.bincount(into.labels.searchsorted(labels), weights, len(into.labels))
    return same_labels(reading, labels)


def _near_boundary(base: Baseline, among: np.ndarray, draws: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """(indices, weights) whose weighted margins have, on average, the gradient of a smoothed count of right samples.

    The smoothed step is the normal distribution function of margin / bandwidth, so each weight is its density,
    over the probability of being drawn. Beyond 3.5 bandwidths the density is 0.2% of its peak, and is left out.
    """
    assert base.bandwidth
    near = among[np.abs(base.reading.margins[among]) <= 3.5 * base.bandwidth]
    if not len(near):
        return near, np.empty(0)
    near = near[base.reading.labels[near].argsort(kind="stable")]  # so that each class gets its fair share
    density = np.exp(-0.5 * (base.reading.margins[near].astype(float) / base.bandwidth) ** 2)
    ones = np.ones(len(near), np.int64)
    probabilities = allocate(density, ones, draws)
    drawn = systematic(probabilities, ones, rng)[0]
    drawn = drawn[near[drawn].argsort()]
    return near[drawn], density[drawn] / probabilities[drawn] / (base.bandwidth * np.sqrt(2 * np.pi))


def _pilot(measurer: Measurer, base: Baseline, present: np.ndarray) -> dict[str, Tensor]:
    """Each parameter's squared gradient, summed over a few samples of a few classes."""
    squares = {name: torch.zeros(base.weights.tensors[name].shape, dtype=torch.float32) for name in measurer.trainable}

    def add(label: int, gradient: dict[str, Tensor | None], factor: float) -> None:
        for name, tensor in gradient.items():
            if tensor is not None:
                squares[name] += tensor.to_dense().float().square().cpu()

    labels, chosen = base.reading.labels, present[:: 1 + len(present) // PILOT_CLASSES]
    indices = np.sort(np.concatenate([np.flatnonzero(labels == label)[:PILOT_SAMPLES] for label in chosen]))
    measurer.use(base.weights)
    measurer.reader.gradients(
        indices, labels[indices], np.ones(len(indices)), measurer.method.score, list(squares), add
    )
    for square in squares.values():
        measurer.backend.ranks.sum(square)
    return squares
