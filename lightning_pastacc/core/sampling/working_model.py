"""A cheap model of how an update moved the margins. It steers the draw; no estimate relies on its being right."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_pastacc.core.sampling.strata import Strata

OFFSET_PRIOR = 4.0  # in samples: how firmly a class's or pair's offset is held to zero
SCALE_PRIOR = 8.0  # likewise, its scale to the common one
SLOPE_PRIOR = 8.0  # and its slope


class Flips(NamedTuple):
    """One value for going from right to wrong, and one for going back."""

    broken: np.ndarray
    fixed: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        """Of a sample's change, if these are its chances."""
        return (self.broken + self.fixed - (self.fixed - self.broken) ** 2).clip(0)


@dataclass(frozen=True, eq=False)
class Movement:
    """For each stratum, the centre and scale of a Student's t with 4 degrees of freedom."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, strata: Strata, shifts: np.ndarray, read: np.ndarray, moves: np.ndarray) -> Movement:
        """Fit it to the margin changes `moves` of samples in the strata `read`, given EF's shift for each class.

        The centre is linear in the margin and in the shifts of the class and of the rival, plus shrunken offsets for
        the class, the rival and the pair, and a shrunken slope for the pair. The scale has a factor for the age, the
        class and the rival. Samples near the boundary count most, since they are the ones that flip.
        """
        near = max(np.abs(strata.margin[strata.nearer <= max(0.3, strata.nearer.min())]).max(), 1e-6)
        shifts = np.append(shifts, 0.0)
        columns = [strata.margin.clip(-near, near), strata.margin, shifts[strata.label], shifts[strata.rival]]
        features = np.stack([np.ones(len(strata)), *columns])
        weight = 1 / (1 + (strata.margin[read] / (2 * near)) ** 2)
        unit = np.sqrt((weight * features[:, read] ** 2).mean(1)) + 1e-30
        design = features[:, read] / unit[:, None]
        gram = np.einsum("in,jn->ij", design * weight, design) + 1e-2 * np.eye(len(design))

        factors = [strata.label, strata.rival, strata.pair]
        offsets = [np.zeros(factor.max() + 1) for factor in factors]
        slopes = np.zeros(len(design))
        residual = moves.astype(float)
        for _ in range(3):  # backfitting
            more = np.linalg.solve(gram, design @ (weight * residual))
            slopes += more
            residual -= more @ design
            for factor, offset in zip(factors, offsets):
                residual += offset[factor[read]]
                offset[:] = _shrunk_means(factor, read, weight, residual, OFFSET_PRIOR)
                residual -= offset[factor[read]]
        centre = np.einsum("i,in->n", slopes / unit, features) + sum(o[f] for f, o in zip(factors, offsets))
        tilt = _pair_slopes(strata.pair, columns[0] / near, read, weight, residual)
        residual -= tilt[read]

        scale = np.full(len(centre), np.average(np.abs(residual), weights=weight) + 1e-9)
        for factor in (strata.age, strata.label, strata.rival):
            scale *= 1 + _shrunk_means(factor, read, weight, np.abs(residual) / scale[read] - 1, SCALE_PRIOR)[factor]
        understated = 1 + 3.5 / np.sqrt(max(len(read), 100))  # residuals are smaller for the samples that were fitted
        return cls(centre + tilt, understated * scale)

    @classmethod
    def of_stale(cls, strata: Strata, read: np.ndarray, moves: np.ndarray, update: Movement) -> Movement:
        """Fit how far the stale margins are off, by the `moves` from them to the true ones. Those of age 0 are true."""
        stale = strata.age > 0
        among = stale[read]
        drift = cls.fit(strata, np.zeros(strata.slices.classes), read[among], moves[among]) if among.any() else update
        return cls(drift.centre * stale, np.where(stale, drift.scale, 1e-30))

    def then(self, later: Movement) -> Movement:
        return Movement(self.centre + later.centre, np.hypot(self.scale, later.scale))

    def chance_right(self, margins: np.ndarray) -> np.ndarray:
        t = (margins + self.centre) / self.scale
        u = t / np.sqrt(4 + t * t)
        return (0.5 + u * (0.75 - 0.25 * u * u)).clip(0, 1)


def _shrunk_means(factor: np.ndarray, read: np.ndarray, weight: np.ndarray, y: np.ndarray, prior: float) -> np.ndarray:
    levels = factor.max() + 1
    return np.bincount(factor[read], weight * y, levels) / (np.bincount(factor[read], weight, levels) + prior)


def _pair_slopes(pair: np.ndarray, x: np.ndarray, read: np.ndarray, weight: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each stratum, what a slope in x of its pair's own adds to the fit."""
    x = x - _shrunk_means(pair, read, weight, x[read], 1e-9)[pair]
    levels = pair.max() + 1
    spread = np.bincount(pair[read], weight * x[read] ** 2, levels)
    return x * (np.bincount(pair[read], weight * x[read] * y, levels) / (spread + SLOPE_PRIOR))[pair]


def flip_chances(strata: Strata, update: Movement, drift: Movement | None) -> Flips:
    """For each stratum, the chances that the update broke a sample and that it fixed one.

    `drift` is how margins had moved between the guide and the model that the update is compared with.
    """
    if drift is None:
        now = update.chance_right(strata.margin)
        return Flips((1 - now) * strata.right, now * ~strata.right)
    was = drift.chance_right(strata.margin)
    now = drift.then(update).chance_right(strata.margin)
    both_ways = np.minimum(was * (1 - now), now * (1 - was)) * np.minimum(1, update.scale / drift.scale)
    return Flips((was - now).clip(0) + both_ways, (now - was).clip(0) + both_ways)
