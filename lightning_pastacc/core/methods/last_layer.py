"""GradSum over the last layer alone. It takes no backward pass, and its size does not grow with the classes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pastacc.core.evaluation.backward import NotDifferentiable
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.methods.gradients import Gradients
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.sampling.guide import Guide

MAX_VALUES = 2**21  # in the rows for the whole past
MISFIT = 0.2  # how far the layer's margins may be from the model's, relative to their size


@dataclass(frozen=True, eq=False, kw_only=True)
class LastLayerGradients(Gradients):
    """One row for each pair of a label and a rival: its samples' weighted features, summed, and a column for the bias.

    A margin is (the label's weights - the rival's) · features, so the row is the gradient for the label's weights,
    and minus that for the rival's. `labels` are all the classes.
    """

    pairs: np.ndarray  # two rows: the labels, and the rivals

    @classmethod
    def empty(
        cls, recipe: str, bandwidth: float | None, tensors: Mapping[str, Tensor], classes: int
    ) -> LastLayerGradients:
        sizes = {name: tensor.numel() for name, tensor in tensors.items()}
        rows = _as_matrix(tensors)[:0].clone()
        pairs = np.empty((2, 0), np.int64)
        return cls(recipe, bandwidth, {}, sizes, np.arange(classes), np.zeros(classes), rows, pairs=pairs)

    def serves(self, recipe: str, guide: Guide, parameters: Collection[str]) -> bool:
        return self.covers(recipe, guide, parameters)

    def ef(self, deltas: Mapping[str, Tensor], classes: int) -> np.ndarray:
        changes = _margins(_as_matrix(deltas), self.pairs, self.rows)
        return np.bincount(self.pairs[0], changes, classes)

    def with_samples(
        self, weights: Weights, scores: Scores, features: Tensor, multipliers: np.ndarray
    ) -> LastLayerGradients:
        """Add samples, once their margins are seen to be the layer's, or a multiple of them as with a temperature."""
        matrix = _as_matrix({name: weights.tensors[name] for name in self.parameters})
        features = F.pad(features, (0, matrix.shape[1] - features.shape[1]), value=1)
        pairs = np.stack([scores.labels, scores.rivals])
        own = _margins(matrix, pairs, features)
        factor = own @ scores.margins / (own @ own) if own.any() else 1.0
        if not np.linalg.norm(scores.margins - factor * own) <= MISFIT * np.linalg.norm(scores.margins) + 1e-20:
            raise NotDifferentiable(TOO_LARGE)

        features *= torch.from_numpy(factor * multipliers).float()[:, None]
        distinct, places = np.unique(np.hstack([self.pairs, pairs]), axis=1, return_inverse=True)
        rows = features.new_zeros(distinct.shape[1], features.shape[1])
        rows.index_add_(0, torch.from_numpy(places.ravel()), torch.cat([self.rows, features]))
        mass = self.mass + np.bincount(scores.labels, multipliers, len(self.mass))
        return replace(self, rows=rows, pairs=distinct, mass=mass)


TOO_LARGE = (
    "GradSum over all that trains would cost too much, and the logits do not come from a linear layer that trains. "
    "Probe(draws=2000) takes it anyway"
)


def _as_matrix(tensors: Mapping[str, Tensor]) -> Tensor:
    """A layer's weight and bias side by side, with a row for each class. A single output is class 1's."""
    matrix = torch.column_stack([tensor.float() for tensor in tensors.values()])
    return F.pad(matrix, (0, 0, 1, 0)) if len(matrix) == 1 else matrix


def _margins(matrix: Tensor, pairs: np.ndarray, features: Tensor) -> np.ndarray:
    labels, rivals = torch.from_numpy(pairs).long()
    return matrix[labels].sub_(matrix[rivals]).mul_(features).sum(1).double().numpy()
