"""The rival to beat: test the new model on a random subsample, against the old model's stored results."""

import numpy as np

from lightning_pastacc.core.data.slices import Layout, Slices
from lightning_pastacc.core.results import Change
from lightning_pastacc.core.sampling.totals import SIDES, Totals


def subsample(actual: Change, budget: int, rng: np.random.Generator) -> Change:
    """One such test. Its outcome depends only on how many broken and fixed samples it draws from each class, so
    those counts are drawn directly from the full pass's. Its interval has the same formula as the probe's."""
    counts = np.zeros((1 + max(actual.per_class), 3), np.int64)
    for label, part in actual.per_class.items():
        broken, fixed = (round((share or 0) * part.size) for share in (part.broken, part.fixed))
        counts[label] = broken, fixed, part.size - broken - fixed
    drawn = rng.multivariate_hypergeometric(counts.ravel(), min(budget, actual.size)).reshape(-1, 3)
    counts, drawn = (np.vstack([rows.sum(0), rows]) for rows in (counts, drawn))
    size, read = counts.sum(1), drawn.sum(1)
    weight, net = size / read.clip(1), drawn[:, 1] - drawn[:, 0]
    variance = weight * (weight - 1) * (drawn[:, :2].sum(1) - net**2 / read.clip(1))
    limits = net + (size - read) * SIDES
    heaviest = np.stack([weight - 1] * 2)
    slices = Slices(len(size) - 1, Layout({}))
    return Totals(slices, size, None, weight * drawn[:, 0], weight * net, variance, heaviest, limits).change()
