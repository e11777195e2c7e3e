"""A replay runs a few samples again, to see whether a model still gives the results that are stored for it."""

import numpy as np
import torch

from lightning_pastacc.core.data.slices import Layout
from lightning_pastacc.core.evaluation.scores import MAX_MARGIN, Scores

REPLAY = 256  # samples in all
REPLAY_EACH = 4  # and at least this many of each data set
INT8_EPSILON = 2**-5  # stands where a float's epsilon does, for a model that rounds its activations to int8


def replay_positions(layout: Layout, rng: np.random.Generator) -> np.ndarray:
    """Choose ascending positions in the layout, at random within each data set."""
    chosen = []
    for name, span in layout.spans.items():
        size = layout.sizes[name]
        share = max(REPLAY_EACH, REPLAY * size // layout.total)
        chosen.append(span.start + np.sort(rng.choice(size, min(size, share), replace=False)))
    return np.concatenate(chosen)


def rounding(values: np.ndarray, epsilon: float, device: torch.device) -> float:
    """How far rounding, which differs with a batch's shape, may move such values. GPUs may use TF32."""
    relative = max(16 * epsilon, 1e-3 if device.type == "cpu" else 1e-2)
    return relative * max(float(np.abs(np.nan_to_num(values, nan=0, posinf=0, neginf=0)).mean()), 0.1)


def agree(stored: Scores, now: Scores, epsilon: float, device: torch.device) -> bool:
    """Whether the margins of the same samples are equal but for rounding."""
    a, b = (np.where(scores.margins > -MAX_MARGIN, scores.margins, 0) for scores in (stored, now))
    tolerance = rounding(a, epsilon, device)
    errors = np.abs(a - b)
    # Half precision needs a wide tolerance for single samples, which a small shift of all must not hide in.
    return bool(errors.max() <= tolerance and errors.mean() <= tolerance / 8)
