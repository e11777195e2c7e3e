"""A replay runs a few samples again, to see whether a model still gives the results that are stored for it."""

import math
from collections.abc import Callable

import numpy as np

from lightning_pastacc.core.data.slices import Layout
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.models.placement import TF32_EPSILON

REPLAY = 256  # samples in all, or down to half as many on a small past
REPLAY_EACH = 4  # and at least this many of each data set
KEPT = 2 * REPLAY  # results by which a model that has had no full pass is recognised
MASKED = 5e3  # masks are usually -1e4 or lower
INT8_EPSILON = 2**-5  # stands where a float's epsilon does, for a model that rounds its activations to int8


def replay_size(past: int) -> int:
    """How many samples a replay runs, on a past of this size."""
    return int(np.clip(past // 32, REPLAY // 2, REPLAY))


def replay_positions(layout: Layout, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose about `count` ascending positions in the layout, at random within each data set."""
    chosen = []
    for name, span in layout.spans.items():
        size = layout.sizes[name]
        share = max(REPLAY_EACH, count * size // layout.total)
        chosen.append(span.start + np.sort(rng.choice(size, min(size, share), replace=False)))
    return np.concatenate(chosen)


def scale_of(values: np.ndarray) -> float:
    """The typical size of outputs or margins, to which rounding is in proportion."""
    sizes = np.abs(values[np.abs(values) < _ceiling(values)])
    return max(float(sizes.mean()) if len(sizes) else 0, 0.1)


def _ceiling(values: np.ndarray) -> float:
    """The size from which a value comes from a mask: large, and far larger than the smallest ones."""
    sizes = np.abs(values[np.isfinite(values)])
    return max(MASKED, 1000 * float(np.quantile(sizes, 0.02, method="lower")) if len(sizes) else 0)


def agree(stored: Scores, now: Scores, epsilon: float, shaken: Callable[[np.ndarray], Scores]) -> bool:
    """Whether the margins of the same samples are equal but for rounding.

    Networks differ widely in how they magnify coarse rounding. So where the usual limit is passed, this one's
    noise is measured: `shaken` runs some of the positions again, with other rounding.
    """
    scale = scale_of(stored.margins)
    errors = _distances(stored, now)
    usual = scale * np.clip(16 * epsilon, 1e-3, 0.125)
    # Single samples need a wide limit, which a small shift of all must not hide in.
    if errors.max() <= usual and errors.mean() <= usual / 8:
        return True
    if epsilon < TF32_EPSILON or errors.mean() > scale:
        return False
    some = np.arange(0, len(now), math.ceil(len(now) / (2 * REPLAY)))
    noise = _distances(now[some], shaken(some))
    return bool(errors.mean() <= 1.5 * noise.mean() and np.quantile(errors, 0.99) <= 2 * noise.max())


def same_verdicts(stored: Scores, now: Scores, epsilon: float) -> bool:
    """Whether the same samples are right, but for those that rounding in other batches can carry over the boundary."""
    flipped = stored.right != now.right
    return bool((_distances(stored, now)[flipped] <= 64 * epsilon * scale_of(stored.margins)).all())


def _distances(a: Scores, b: Scores) -> np.ndarray:
    ceiling = _ceiling(a.margins)
    return np.abs(a.margins.clip(-ceiling, ceiling) - b.margins.clip(-ceiling, ceiling))
