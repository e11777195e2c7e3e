"""Running any weights on the past, through the one live model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
from torch import Tensor

from lightning_pastacc.core.evaluation.outputs import OutputKind
from lightning_pastacc.core.evaluation.reader import Reader
from lightning_pastacc.core.evaluation.revision import DataChanged
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.models.weights import Weights, difference


class Evaluator:
    """Loads the weights that are asked for, and gives the model its own back at the end."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.model = reader.model
        self.past = reader.past
        self.live = Weights({})  # the latest snapshot
        self.trainable: list[str] = []
        self.revised: set[str] = set()  # the data sets whose stored results were just carried over to today's samples
        self._own: Weights | None = None  # `live`, unless this rank's weights differ from it
        self._loaded: Weights | None = None
        self._borrowed = False
        self._exits = ExitStack()

    def snapshot(self) -> Weights:
        """Take the model's weights now. Where ranks differ, as in BatchNorm's statistics, rank 0's count."""
        ranks = self.model.ranks
        own = self.model.snapshot()
        self.trainable = self.model.trainable()
        first = ranks.broadcast(own.hashes)
        differing = set().union(*ranks.gather([name for name in first if first[name] != own.hashes.get(name)]))
        agreed = not ranks.any(own.hashes != first)
        if agreed:
            self.live = self._own = own
        else:
            sent = ranks.broadcast({name: own.tensors.get(name) for name in differing})
            self.live = Weights({name: (sent if name in sent else own.tensors)[name] for name in first})  # type: ignore[misc]
            self._own = None
        return self.live

    def restore(self, weights: Weights) -> None:
        """Give the model these weights for good. Call it outside `running`, which would undo it."""
        self.model.load(weights)
        self.live = self._own = weights

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context of every pass, after a `snapshot`. The model leaves it as it came."""
        with self.model.evaluating(), self._exits:
            self._loaded = self._own
            self._borrowed = False
            self.revised = set()
            yield

    def use(self, weights: Weights) -> None:
        if self._loaded is not None and weights.same_as(self._loaded):
            return
        if not self._borrowed:
            self._exits.enter_context(self.model.borrowed())
            self._borrowed = True
        self._loaded = None  # in case loading fails half way
        self.model.load(weights)
        self._loaded = weights

    def read(self, weights: Weights, kind: OutputKind, indices: np.ndarray, title: str = "") -> Scores:
        self.use(weights)
        return self.reader.read(indices, kind, title)

    def require_same(self, stored: Scores, now: Scores, indices: np.ndarray) -> None:
        """Raise `DataChanged` unless the samples that were just read are those that the stored scores were taken on.

        A digest that differs right after a revision belongs to a field that changes on each read, and is passed over.
        """
        layout = self.past.layout
        names = set(layout.names_of(indices[~stored.same_samples(now)])) - self.revised
        names |= set(layout.names_of(indices[stored.labels != now.labels]))
        if names:
            raise DataChanged(names)

    def difference(self, before: Weights, after: Weights, names: Sequence[str]) -> dict[str, Tensor]:
        """ΔW for the named parameters."""
        epsilons = {prefix: getattr(norm, "eps", 1e-5) for prefix, norm in self.model.norms.items()}
        return difference(before, after, names, epsilons)
