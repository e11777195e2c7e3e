"""EF: what the weights alone say about an update."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr

from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.measuring import Measurer
from lightning_pastacc.core.weights import Weights


@dataclass(frozen=True, eq=False)
class Effect:
    """`sums` is GradSum · ΔW for each class, and `shifts` the mean change of margin that it implies.

    Both are zero where `missing` says why there is no EF.
    """

    sums: np.ndarray
    shifts: np.ndarray
    distance: float  # ‖ΔW‖
    missing: str = ""

    @classmethod
    def of(cls, measurer: Measurer, base: Baseline, before: Weights, after: Weights) -> "Effect":
        assert base.gradients is not None
        gradients, zero = base.gradients, np.zeros(base.classes)
        changed, backend = set(after.changed_from(before)), measurer.backend
        moved = [name for name in backend.parameters if name in changed]
        moved += [layer + "weight" for layer in backend.norms if layer + "running_mean" in changed]
        if left_out := [name for name in moved if name not in gradients.sizes]:
            why = f"No EF: {left_out[0]} changed, and GradSum was taken while it was frozen or absent."
            return cls(zero, zero, np.inf, why)
        steps = measurer.steps(before, after, list(gradients.sizes))
        sums = gradients.ef(steps, base.classes)
        if not np.isfinite(sums).all():
            return cls(zero, zero, np.inf, "No EF: the weights or their gradients are not finite.")
        mass = gradients.by_class(gradients.mass, base.classes)
        distance = float(np.sqrt(sum(float(torch.linalg.vector_norm(step)) ** 2 for step in steps.values())))
        # half a sample on the boundary keeps a class that has none there from getting a wild shift
        return cls(sums, sums / (mass + (0.2 / base.bandwidth if base.bandwidth else 1e-9)), distance)

    def by_label(self, base: Baseline) -> dict[int, float]:
        """The paper's EF is a sum over samples. The boundary's is reported as a change of the class's accuracy."""
        values = self.sums / base.class_sizes.clip(1) if base.bandwidth else self.sums
        return {} if self.missing else {int(k): float(values[k]) for k in np.flatnonzero(base.class_sizes)}

    def crossings(self, base: Baseline) -> np.ndarray:
        """For each class, the net number of samples that these shifts would carry across the boundary.

        Unlike EF itself, this knows on which side the nearest samples lie, which decides the change when few flip.
        A margin follows its class's shift, against its rival's, with noise in proportion to the shifts.
        """
        cells, shifts = base.cells, np.append(self.shifts, 0.0)
        noise = 0.6 * np.sqrt(np.mean(self.shifts[base.class_sizes > 0] ** 2)) + 1e-45
        right = ndtr((cells.margin + 0.8 * shifts[cells.label] - 0.3 * shifts[cells.rival]) / noise)
        return np.bincount(cells.label, cells.size * (right - cells.right), base.classes)
