"""Whether a model's results could be those of guessing."""

import numpy as np

from lightning_pastacc.core.evaluation.scores import Scores

SIGNIFICANT = 3.0  # standard errors by which a model must beat chance


def beats_chance(scores: Scores, classes: int) -> bool:
    """Whether a model is right more often than if its predictions were shuffled among the samples.

    This is the test of Cohen's kappa against zero. It asks little of a weak model on rare classes, and fails one
    that always predicts the commonest class. Shuffling tells nothing where there is one label, so guessing stands in.
    """
    right = scores.right
    size = len(scores)
    hits = np.bincount(scores.labels[right], minlength=classes)
    misses = np.bincount(scores.rivals[~right])
    labelled = np.bincount(scores.labels, minlength=classes) / size
    predicted = (hits + np.pad(misses, (0, len(hits)))[: len(hits)]) / size
    if labelled.max() == 1:
        return bool(right.mean() > 1 / classes)
    chance = labelled @ predicted
    variance = (chance + chance**2 - (labelled * predicted) @ (labelled + predicted)) / size
    return bool(right.mean() > chance + SIGNIFICANT * np.sqrt(np.maximum(variance, 0)) + 1e-12)
