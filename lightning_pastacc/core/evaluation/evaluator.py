"""Running any weights on the past, through the one live model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.features import Tap
from lightning_pastacc.core.evaluation.outputs import OutputKind
from lightning_pastacc.core.evaluation.reader import Reader
from lightning_pastacc.core.evaluation.replay import INT8_EPSILON, agree
from lightning_pastacc.core.evaluation.revision import DataChanged
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.models.model import Model
from lightning_pastacc.core.models.placement import TF32_EPSILON
from lightning_pastacc.core.models.weights import Weights, difference

ODD_BATCH = 7


def agreed_snapshot(model: Model) -> tuple[Weights, bool]:
    """(the model's weights, whether every rank has them). Where ranks differ, as in BatchNorm's, rank 0's count."""
    ranks = model.ranks
    own = model.snapshot()
    first = ranks.broadcast(own.hashes)
    if not ranks.any(own.hashes != first):
        return own, True
    differing = set().union(*ranks.gather([name for name in first if first[name] != own.hashes.get(name)]))
    sent = ranks.broadcast({name: own.tensors[name] for name in differing if name in own.tensors})
    return Weights({name: (sent if name in sent else own.tensors)[name] for name in first}), False


class Evaluator:
    """Loads the weights that are asked for, unless the model has them already."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.model = reader.model
        self.past = reader.past
        self.live = Weights({})  # the latest snapshot
        self.trainable: list[str] = []
        self.revised: set[str] = set()  # the data sets whose stored results were just carried over to today's samples
        self._own: Weights | None = None  # `live`, unless this rank's weights differ from it
        self._loaded: Weights | None = None

    def snapshot(self) -> Weights:
        """Take the model's weights now."""
        self.live, is_own = agreed_snapshot(self.model)
        self._own = self.live if is_own else None
        self.trainable = self.model.trainable()
        return self.live

    def restore(self, weights: Weights) -> None:
        """Give the model these weights for good. Call it outside `running`, which would undo it."""
        self.model.load(weights)
        self.live = self._own = weights

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context of every pass, after a `snapshot`. The model leaves it as it came."""
        with self.model.evaluating():
            self._loaded = self._own
            self.revised = set()
            yield

    def use(self, weights: Weights) -> None:
        if self._loaded is not None and weights.same_as(self._loaded):
            return
        self._loaded = None  # in case loading fails half way
        self.model.load(weights)
        self._loaded = weights

    def read(
        self, weights: Weights, kind: OutputKind, indices: np.ndarray, title: str = "", tap: Tap | None = None
    ) -> Scores:
        self.use(weights)
        return self.reader.read(indices, kind, title, tap=tap)

    def gives(self, weights: Weights, stored: Evaluation, now: Evaluation) -> bool:
        """Whether these weights, which gave the results `now`, gave the `stored` ones for those samples too."""
        epsilon = max(stored.kind.epsilon, now.kind.epsilon)
        # In bfloat16 on both sides, the weights round alike, and only the activations can differ.
        share = epsilon / 8 if stored.kind.epsilon == now.kind.epsilon > TF32_EPSILON else epsilon

        def shaken(positions: np.ndarray) -> Scores:
            """In other batches, and with the weights moved as rounding would. Int8 layers need only the batches."""
            self.use(weights if epsilon == INT8_EPSILON else weights.shaken(self.model.parameters, share))
            return self.reader.read(now.indices_at(positions), now.kind, most=ODD_BATCH)

        return stored.kind.classes == now.kind.classes and agree(stored.scores, now.scores, epsilon, shaken)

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
