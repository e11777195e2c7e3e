"""Measuring any weights on the past, through the one live model: baselines, and what is missing from them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch

from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.gradients import Accumulator, Gradients
from lightning_pastacc.core.margins import LIMIT, Reading
from lightning_pastacc.core.methods import GradSum, Method
from lightning_pastacc.core.reader import Reader
from lightning_pastacc.core.sampling import allocate, systematic
from lightning_pastacc.core.weights import Weights, difference

REPLAY, REPLAY_EACH = 256, 4  # samples to replay in all, and at least of each data set
DRAW_BATCH = 64  # a batch size that fits for testing may not fit for a backward pass


class LabelsChanged(Exception):
    """A sample that was read again has another label than in the baseline."""


class Measurer:
    def __init__(self, reader: Reader, method: Method) -> None:
        self.reader, self.method, self.backend, self.past = reader, method, reader.backend, reader.past
        self.trainable = self.backend.trainable()
        self.live: Weights | None = None
        self._loaded: Weights | None = None
        self._stack = ExitStack()

    def snapshot(self) -> Weights:
        """The model's weights now. Where ranks differ, as BatchNorm's statistics do, rank 0's: those get saved."""
        ranks, own = self.backend.ranks, self.backend.snapshot()
        self.trainable = self.backend.trainable()
        first = ranks.broadcast(own.hashes)
        differing = set().union(*ranks.gather([name for name in first if first[name] != own.hashes[name]]))
        self.live = None if differing else own
        return Weights(own.tensors | ranks.broadcast({n: own.tensors[n] for n in differing})) if differing else own

    @contextmanager
    def visiting(self) -> Iterator[None]:
        """Every measurement happens in here, after a `snapshot`. The model leaves as it came."""
        with self.backend.evaluating(), self._stack:
            self._loaded, self._borrowed = self.live, False
            yield

    def use(self, weights: Weights) -> None:
        if self._loaded is None or not weights.same_as(self._loaded):
            if not self._borrowed:
                self._stack.enter_context(self.backend.borrowed())
            self._loaded, self._borrowed = weights, True
            self.backend.load(weights)

    def read(self, weights: Weights, indices: np.ndarray, title: str = "") -> Reading:
        self.use(weights)
        return self.reader.read(indices, title)

    def reread(self, base: Baseline, weights: Weights, indices: np.ndarray, title: str = "") -> Reading:
        return _same_labels(self.read(weights, indices, title), base.reading.labels[indices])

    def steps(self, before: Weights, after: Weights, names: Sequence[str]) -> dict[str, torch.Tensor]:
        return difference(
            before, after, names, {layer: getattr(m, "eps", 1e-5) for layer, m in self.backend.norms.items()}
        )

    def first(self, weights: Weights) -> Baseline:
        """A baseline that assumes nothing."""
        self.use(weights)
        classes = self.reader.inspect()
        self.reader.check_repeatable(list(self.past.sizes))
        reading = self.read(weights, np.arange(len(self.past)), "Past: baseline")
        return Baseline(weights, self.past.sizes, reading, classes, self.reader.probabilities, str(self.backend.dtype))

    def sweep(self, base: Baseline, weights: Weights) -> Baseline:
        """The full pass, under other weights. The paper's GradSum runs every sample too, so it comes along."""
        everything, moved = np.arange(len(self.past)), replace(base, weights=weights, gradients=None)
        if not isinstance(self.method, GradSum):
            return replace(moved, reading=self.reread(base, weights, everything, "Past: full pass"))
        gradients = self.empty_gradients(moved, self.trainable)
        reading = self.accumulate(gradients, weights, everything, base.reading.labels, np.ones(len(everything)))
        return replace(moved, reading=reading, gradients=gradients, recipe=self.method.recipe)

    def refreshed(self, base: Baseline, rng: np.random.Generator) -> Baseline:
        """The baseline of the same weights on today's past, measuring only what is missing or no longer true."""
        kept = [name for name, size in self.past.sizes.items() if base.sizes.get(name) == size]
        if not kept or base.precision != str(self.backend.dtype) or not self._replays(base, kept, rng):
            return self.first(base.weights)
        if kept == list(base.sizes) == list(self.past.sizes):
            return base
        added = [name for name in self.past.sizes if name not in kept]
        self.reader.check_repeatable(added)
        new = {name: self.read(base.weights, self.past.indices([name]), "Past: new data") for name in added}
        grown = base.with_parts({name: new[name] if name in new else base.parts[name] for name in self.past.sizes})
        if len(kept) < len(base.sizes) or not self._has_gradients(grown):
            return replace(grown, gradients=None)
        assert grown.gradients is not None
        return self._add_gradients(replace(grown, gradients=grown.gradients.copy()), added, rng)

    def _replays(self, base: Baseline, names: list[str], rng: np.random.Generator) -> bool:
        """Whether some samples of each data set still give the margins and labels that the baseline holds."""
        rows, starts = {}, dict(zip(self.past.sizes, self.past.offsets))
        for name in names:
            size = base.sizes[name]
            rows[name] = np.sort(
                rng.choice(size, min(size, max(REPLAY_EACH, REPLAY * size // len(base.reading))), False)
            )
        stored = Reading.join([base.parts[name][rows[name]] for name in names])
        now = self.read(base.weights, np.concatenate([starts[name] + rows[name] for name in names]))
        margins = (torch.from_numpy(np.where(r.margins > -LIMIT, r.margins, 0)) for r in (stored, now))
        return np.array_equal(stored.labels, now.labels) and self.reader.agree(*margins)

    def completed(self, base: Baseline, rng: np.random.Generator) -> Baseline:
        """With this method's GradSum, for every parameter that trains."""
        if self._has_gradients(base):
            return base
        distances = np.abs(base.reading.margins)
        bandwidth = max(float(np.quantile(distances, 0.1, overwrite_input=True)), 1e-6)
        empty = self.empty_gradients(base, self.trainable)
        base = replace(base, gradients=empty, recipe=self.method.recipe, bandwidth=bandwidth)
        return self._add_gradients(base, list(base.sizes), rng)

    def _has_gradients(self, base: Baseline) -> bool:
        covered = base.gradients is not None and base.gradients.covers(self.trainable, np.flatnonzero(base.class_sizes))
        return covered and base.recipe == self.method.recipe

    def empty_gradients(self, base: Baseline, names: Sequence[str]) -> Gradients:
        tensors = {name: base.weights.tensors[name] for name in names}
        return Gradients.zeros(tensors, np.flatnonzero(base.class_sizes), self.method.max_bytes)

    def _add_gradients(self, base: Baseline, names: list[str], rng: np.random.Generator) -> Baseline:
        assert base.gradients is not None
        if names:
            indices, weights = self.past.indices(names), None
            if not isinstance(self.method, GradSum):
                indices, weights = _near_boundary(base, indices, self.method.draws, rng)
            weights = np.ones(len(indices)) if weights is None else weights
            self.accumulate(base.gradients, base.weights, indices, base.reading.labels[indices], weights)
        return base

    def accumulate(
        self, into: Gradients, at: Weights, indices: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Reading:
        """Add these samples' weighted gradients to `into`."""
        self.use(at)
        if self.backend.ranks.rank:  # what `into` held must enter the sum across ranks once
            into.rows.zero_()
        accumulator = Accumulator(into, self.backend.device)
        most = None if isinstance(self.method, GradSum) else DRAW_BATCH
        score, names = self.method.score, list(into.sizes)
        reading = self.reader.gradients(indices, labels, weights, score, names, accumulator.add, most)
        accumulator.flush()
        self.backend.ranks.sum(into.rows)
        into.mass[:] += np.bincount(into.labels.searchsorted(labels), weights, len(into.labels))
        return _same_labels(reading, labels)


def _same_labels(reading: Reading, labels: np.ndarray) -> Reading:
    if not np.array_equal(reading.labels, labels):
        raise LabelsChanged("The past's labels differ between reads. Give a past that stays the same during an update.")
    return reading


def _near_boundary(base: Baseline, among: np.ndarray, draws: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """(indices, weights) whose weighted margins have, on average, the gradient of a smoothed count of right samples.

    The smoothed step is the normal distribution function of margin / bandwidth, so each weight is its density,
    over the probability of being drawn. Beyond 3.5 bandwidths the density is 0.2% of its peak, and is left out.
    """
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
