"""The metric: from logits and labels to what counts as right. It is top-1 accuracy."""

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.evaluation.scores import MAX_MARGIN, Scores


def rivals_of(logits: Tensor, labels: Tensor) -> Tensor:
    """The best class other than the label."""
    return logits.detach().scatter(1, labels[:, None], -torch.inf).argmax(1)


def margins_of(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    return (logits.gather(1, labels[:, None]) - logits.gather(1, rivals[:, None]))[:, 0]


def scores_of(logits: Tensor, labels: Tensor, digests: np.ndarray) -> Scores:
    """Score samples. One is wrong if a logit is NaN, or if the model has no class for its label."""
    largest, predictions = logits.max(1)
    has_class = (labels >= 0) & (labels < logits.shape[1])
    columns = labels * has_class
    rivals = torch.where(has_class, rivals_of(logits, columns), predictions)
    margins = margins_of(logits, columns, rivals).float().clamp(-MAX_MARGIN, MAX_MARGIN)
    margins = torch.where(predictions == labels, margins.clamp_min(1e-30), margins)  # the lower class wins a tie
    margins = torch.where(has_class & ~largest.isnan(), margins, -MAX_MARGIN)
    return Scores(labels.int().numpy(), margins.numpy(), rivals.int().numpy(), digests)
