"""EF: what the weights alone say about an update."""

from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import ndtr

from lightning_pastacc.core.evaluation.evaluator import Evaluator
from lightning_pastacc.core.methods.gradients import Gradients
from lightning_pastacc.core.methods.last_layer import LastLayerGradients
from lightning_pastacc.core.models.weights import EXTRA_STATE, Weights
from lightning_pastacc.core.sampling.guide import Guide


@dataclass(frozen=True, eq=False)
class Effect:
    """For each class, `sums` is GradSum · ΔW, and `shifts` the mean change of margin that it implies.

    Both are zero where `missing` says why there is no EF.
    """

    sums: np.ndarray
    shifts: np.ndarray
    distance: float = np.inf  # ‖ΔW‖
    by_label: dict[int, float] = field(default_factory=dict)  # EF as it is reported
    scope: str = ""  # "all" if it covers every parameter that moved, or "last layer"
    missing: str = ""

    @classmethod
    def none(cls, guide: Guide, why: str) -> Effect:
        zero = np.zeros(guide.slices.classes)
        return cls(zero, zero, missing=f"No EF: {why}.")

    @classmethod
    def of(cls, evaluator: Evaluator, guide: Guide, gradients: Gradients, before: Weights, after: Weights) -> Effect:
        changed = set(after.changed_from(before))
        moved = [name for name in evaluator.model.parameters if name in changed]
        moved += [prefix + "weight" for prefix in evaluator.model.norms if prefix + "running_mean" in changed]
        left_out = [name for name in moved if name not in gradients.parameters]
        if left_out and not isinstance(gradients, LastLayerGradients):
            return cls.none(guide, f"{left_out[0]} changed, and GradSum was taken while it was frozen or absent")
        if any(EXTRA_STATE in name for name in changed) and not moved:
            return cls.none(guide, "only extra state changed, which has no gradient")
        classes = guide.slices.classes
        deltas = evaluator.difference(before, after, list(gradients.parameters))
        sums = gradients.ef(deltas, classes)
        if not np.isfinite(sums).all():
            return cls.none(guide, "the weights or their gradients are not finite")
        distance = float(np.sqrt(sum(float(torch.linalg.vector_norm(delta)) ** 2 for delta in deltas.values())))
        # Half a sample on the boundary keeps a class that has none there from getting a wild shift.
        prior = 0.2 / gradients.bandwidth if gradients.bandwidth else 1e-9
        shifts = sums / (gradients.by_class(gradients.mass, classes) + prior)
        # The paper's EF is a sum over samples. The boundary's is reported as a change of the class's accuracy.
        reported = sums / guide.class_sizes.clip(1) if gradients.bandwidth else sums
        by_label = {int(k): float(reported[k]) for k in np.flatnonzero(guide.class_sizes)}
        return cls(sums, shifts, distance, by_label, "last layer" if left_out else "all")

    def crossings(self, guide: Guide) -> np.ndarray:
        """For each class, the net number of samples that these shifts would carry across the boundary.

        Unlike EF itself, this knows on which side the nearest samples lie, which decides the change when few flip.
        A margin follows its class's shift, against its rival's, with noise in proportion to the shifts.
        """
        strata = guide.strata
        shifts = np.append(self.shifts, 0.0)
        noise = 0.6 * np.sqrt(np.mean(self.shifts[guide.class_sizes > 0] ** 2)) + 1e-45
        right = ndtr((strata.margin + 0.8 * shifts[strata.label] - 0.3 * shifts[strata.rival]) / noise)
        return np.bincount(strata.label, strata.size * (right - strata.right), guide.slices.classes)
