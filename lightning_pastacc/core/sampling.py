"""Drawing a fixed number of samples with unequal, known probabilities."""

import numpy as np
from scipy.optimize import brentq


def allocate(weights: np.ndarray, sizes: np.ndarray, budget: int, floor: np.ndarray | float = 0.0) -> np.ndarray:
    """Inclusion probabilities min(1, max(floor, c × weight)) for groups of `sizes`, with c set to spend `budget`.

    The weights must be positive, and the floor alone must cost less than the budget.
    """
    if sizes.sum() <= budget:
        return np.ones(len(sizes))

    def probabilities(log_c: float) -> np.ndarray:
        return np.minimum(1.0, np.maximum(floor, np.exp(log_c) * weights))

    target = budget * (1 - 1e-7)  # rounding must never draw one sample too many
    low, high = np.log(1e-9 / (weights.max() * sizes.sum())), 1 - np.log(weights.min())
    return probabilities(brentq(lambda c: np.log((probabilities(c) * sizes).sum() / target), low, high, xtol=1e-9))


def systematic(probabilities: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """(group, position along all the groups) of each sample drawn.

    Lay the samples end to end, each as long as its probability, and take those under the points u, u + 1, ... for
    one uniform u. Each is then taken with exactly its probability, and every run of groups gets its fair share to
    within one sample. The cost is that of the groups and the draws, however many samples the groups hold.
    """
    lengths = probabilities * sizes
    ends = lengths.cumsum()
    points = np.arange(rng.random(), ends[-1])
    groups = ends.searchsorted(points, side="right")
    from_end = np.ceil((ends[groups] - points) / probabilities[groups]).astype(np.int64)
    return groups, sizes.cumsum()[groups] - from_end.clip(1, sizes[groups])


def skipping(taken: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Positions counted among the untaken, as positions among all. `taken` ascends."""
    return positions + (taken - np.arange(len(taken))).searchsorted(positions, side="right")
