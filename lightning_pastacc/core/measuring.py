"""Measuring any weights on the past, through the one live model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.margins import Reading
from lightning_pastacc.core.methods import Method
from lightning_pastacc.core.reader import Reader
from lightning_pastacc.core.weights import Weights, difference


class LabelsChanged(Exception):
    """A sample that was read again has another label than in the baseline."""


class Measurer:
    def __init__(self, reader: Reader, method: Method) -> None:
        self.reader, self.method, self.backend, self.past = reader, method, reader.backend, reader.past
        self.trainable = self.backend.trainable()
        self.live: Weights | None = None
        self._loaded: Weights | None = None
        self._borrowed = False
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
        return same_labels(self.read(weights, indices, title), base.reading.labels[indices])

    def steps(self, before: Weights, after: Weights, names: Sequence[str]) -> dict[str, torch.Tensor]:
        return difference(
            before, after, names, {layer: getattr(m, "eps", 1e-5) for layer, m in self.backend.norms.items()}
        )


def same_labels(reading: Reading, labels: np.ndarray) -> Reading:
    if not np.array_equal(reading.labels, labels):
        raise LabelsChanged("The past's labels differ between reads. Give a past that stays the same during an update.")
    return reading
