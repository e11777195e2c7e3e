"""A cheap model of how an update moved the margins. It steers the probe; no estimate relies on it being right."""

from dataclasses import dataclass

import numpy as np

from lightning_pastacc.core.cells import Cells

OFFSET_PRIOR = 4.0  # in samples: how firmly a class's or pair's offset is held to zero
SCALE_PRIOR = 8.0  # likewise, its scale to the common one


@dataclass(frozen=True, eq=False)
class Movement:
    """For each cell, the centre and scale of a Student's t with 4 degrees of freedom."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, cells: Cells, shifts: np.ndarray, read: np.ndarray, steps: np.ndarray) -> "Movement":
        """From the margin changes `steps` of samples in the cells `read`, and EF's shift for each class.

        The centre is linear in the margin and in the shifts of the class and of the rival, plus shrunken offsets for
        the class, the rival and the pair. Samples near the boundary count most, since they are the ones that flip.
        """
        near = max(np.abs(cells.margin[cells.nearer <= max(0.3, cells.nearer.min())]).max(), 1e-6)
        shifts = np.append(shifts, 0.0)
        columns = [cells.margin.clip(-near, near), cells.margin, shifts[cells.label], shifts[cells.rival]]
        features = np.stack([np.ones(len(cells.size)), *columns])
        weight = 1 / (1 + (cells.margin[read] / (2 * near)) ** 2)
        unit = np.sqrt((weight * features[:, read] ** 2).mean(1)) + 1e-30
        design = features[:, read] / unit[:, None]
        gram = np.einsum("in,jn->ij", design * weight, design) + 1e-2 * np.eye(len(design))

        factors = [cells.label, cells.rival, cells.pair]
        offsets = [np.zeros(factor.max() + 1) for factor in factors]
        slopes, residual = np.zeros(len(design)), steps.astype(float)
        for _ in range(3):  # backfitting
            more = np.linalg.solve(gram, design @ (weight * residual))
            slopes, residual = slopes + more, residual - more @ design
            for factor, offset in zip(factors, offsets):
                residual += offset[factor[read]]
                offset[:] = _shrunk_means(factor, read, weight, residual, OFFSET_PRIOR)
                residual -= offset[factor[read]]
        centre = np.einsum("i,in->n", slopes / unit, features) + sum(o[f] for f, o in zip(factors, offsets))

        scale = np.full(len(centre), np.average(np.abs(residual), weights=weight) + 1e-9)
        for factor in factors[:2]:
            scale *= 1 + _shrunk_means(factor, read, weight, np.abs(residual) / scale[read] - 1, SCALE_PRIOR)[factor]
        return cls(centre, 1.2 * scale)  # residuals of the fitted samples understate those of the others

    def then(self, step: "Movement") -> "Movement":
        return Movement(self.centre + step.centre, np.hypot(self.scale, step.scale))

    def chance_right(self, margins: np.ndarray) -> np.ndarray:
        t = (margins + self.centre) / self.scale
        u = t / np.sqrt(4 + t * t)
        return (0.5 + u * (0.75 - 0.25 * u * u)).clip(0, 1)


def _shrunk_means(factor: np.ndarray, read: np.ndarray, weight: np.ndarray, y: np.ndarray, prior: float) -> np.ndarray:
    levels = factor.max() + 1
    return np.bincount(factor[read], weight * y, levels) / (np.bincount(factor[read], weight, levels) + prior)


def flip_chances(cells: Cells, step: Movement, drift: Movement | None) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, the chances that the update broke a sample and that it fixed one.

    `drift` is how margins had moved between an older baseline and the update's start.
    """
    if drift is None:
        now = step.chance_right(cells.margin)
        return (1 - now) * cells.right, now * ~cells.right
    was, now = drift.chance_right(cells.margin), drift.then(step).chance_right(cells.margin)
    both_ways = np.minimum(was * (1 - now), now * (1 - was)) * np.minimum(1, step.scale / drift.scale)
    return (was - now).clip(0) + both_ways, (now - was).clip(0) + both_ways
