"""Drawing a fixed number of samples with unequal, known probabilities."""

import numpy as np
from scipy.optimize import brentq


def allocate(priorities: np.ndarray, sizes: np.ndarray, budget: int, floor: np.ndarray | float = 0.0) -> np.ndarray:
    """Inclusion probabilities min(1, max(floor, c × priority)) for strata of `sizes`, with c set to spend `budget`.

    The priorities must be positive, and the floor alone must cost less than the budget.
    """
    if sizes.sum() <= budget:
        return np.ones(len(sizes))

    def probabilities(log_c: float) -> np.ndarray:
        return np.minimum(1.0, np.maximum(floor, np.exp(log_c) * priorities))

    target = budget * (1 - 1e-7)  # rounding must never draw one sample too many
    low = np.log(1e-9 / (priorities.max() * sizes.sum()))
    high = 1 - np.log(priorities.min())
    return probabilities(brentq(lambda c: np.log((probabilities(c) * sizes).sum() / target), low, high, xtol=1e-9))


def systematic(probabilities: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """(stratum, position along all the strata) of each sample drawn.

    Lay the samples end to end, each as long as its probability, and take those under the points u, u + 1, ... for
    one uniform u. Each is then taken with exactly its probability, and every run of strata gets its fair share to
    within one sample. The cost is that of the strata and the draws, however many samples the strata hold.
    """
    lengths = probabilities * sizes
    ends = lengths.cumsum()
    points = np.arange(rng.random(), ends[-1])
    strata = ends.searchsorted(points, side="right")
    from_end = np.ceil((ends[strata] - points) / probabilities[strata]).astype(np.int64)
    return strata, sizes.cumsum()[strata] - from_end.clip(1, sizes[strata])


def skipping(taken: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Positions counted among the untaken, as positions among all. `taken` ascends."""
    return positions + (taken - np.arange(len(taken))).searchsorted(positions, side="right")
