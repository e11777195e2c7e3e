"""The earlier updates that a weights-only method learns from, and its forecast for the next."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_pastacc.core.data.slices import Layout, Slices
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.methods.effect import Effect
from lightning_pastacc.core.methods.regression import Regression
from lightning_pastacc.core.methods.rerun import Rerun, gain_by_class
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.results import Change
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.sampling.totals import SIDES, change_of

UNLIKE = np.array([1.5, 2.0])  # ‖ΔW‖ and ‖shifts‖, as multiples of their 90th percentiles so far


@dataclass(frozen=True, eq=False)
class Point:
    """One verified update. The first three fields are sums over the samples of `seen`, for each class."""

    signal: np.ndarray
    gain: np.ndarray
    count: np.ndarray
    extent: np.ndarray  # ‖ΔW‖ and ‖shifts‖
    errors: np.ndarray  # of the forecast that was made for it, overall and for each class; empty if there was none
    seen: tuple[str, ...]
    before: Weights | None = None  # the paper's method keeps these, to run them on data that comes later
    after: Weights | None = None

    def unseen(self, guide: Guide) -> tuple[str, ...]:
        """The data sets that it could still be run on."""
        return tuple(name for name in guide.sizes if name not in self.seen) if self.before else ()

    def extended(self, guide: Guide, rerun: Rerun) -> Point:
        added = self.unseen(guide)
        if not (added and self.before and self.after and rerun.evaluator.model.fits(self.before)):
            return self
        sums = rerun(self.before, self.after, added)
        return replace(
            self,
            signal=self.signal + sums.ef,
            gain=self.gain + sums.gain,
            count=self.count + sums.samples,
            seen=self.seen + added,
        )


class Reach(NamedTuple):
    radius: np.ndarray  # of the 95% interval: overall, then for each class
    usual_extent: np.ndarray


@dataclass(frozen=True, eq=False)
class Calibration:
    """`paper` says whether the signal is EF itself, as in the paper, or the crossings that it implies."""

    paper: bool
    points: tuple[Point, ...] = ()

    @cached_property
    def regression(self) -> Regression | None:
        if len(self.points) < 2:
            return None
        count = np.stack([point.count for point in self.points]).clip(1)
        x = np.stack([point.signal for point in self.points]) / count
        y = np.stack([point.gain for point in self.points]) / count
        return Regression.trimmed(x, y) if self.paper else Regression.pooled(x, y, count)

    @cached_property
    def reach(self) -> Reach | None:
        """How far the forecasts have been off.

        The next of n exchangeable errors passes the k-th smallest with probability 1 - k / (n + 1), so a radius needs
        19 forecasts, and a class that is newer than them has none.
        """
        errors = [np.abs(point.errors) for point in self.points if len(point.errors)]
        k = math.ceil(0.95 * (len(errors) + 1))
        if k > len(errors):
            return None
        return Reach(np.sort(errors, axis=0)[k - 1], np.quantile([point.extent for point in self.points], 0.9, axis=0))

    def forecast(self, guide: Guide, effect: Effect) -> tuple[Change | None, str]:
        """(the estimate, why there is none or why its interval spans every possible value)."""
        if effect.missing:
            return None, "This method has no estimate without EF. Use verify, a gate, or method='probe'."
        if self.regression is None:
            return None, f"No estimate yet: this method needs two earlier updates, and has {len(self.points)}."
        slices = Slices(guide.slices.classes, Layout({}))
        members = guide.strata.members[: len(slices)]
        size = members @ np.ones(len(guide.strata))
        right = members @ guide.strata.right
        gains = self.regression(self._signal(guide, effect) / size[1:].clip(1)) * size[1:]
        gains = gains.clip(-right[1:], (size - right)[1:])
        delta = np.append(gains.sum(), gains)
        radius, why = self._radius(effect)
        reach = np.maximum(radius * size, 1)  # an interval of no width would pass for an exact result
        low, high = (delta + reach * SIDES).clip(-right, size - right)
        return change_of(slices, size, delta=delta, low=low, high=high, before=right), why

    def _radius(self, effect: Effect) -> tuple[np.ndarray | float, str]:
        if self.reach is None:
            return 1.0, "The interval spans every possible value until 19 forecasts have been checked."
        if (_extent(effect) > UNLIKE * self.reach.usual_extent).any():
            return 1.0, "This update is unlike the earlier ones, so the interval spans every possible value."
        return self.reach.radius, ""

    def _signal(self, guide: Guide, effect: Effect) -> np.ndarray:
        return effect.sums if self.paper else effect.crossings(guide)

    def with_update(
        self, guide: Guide, effect: Effect, after: Scores, ends: tuple[Weights | None, Weights], window: int
    ) -> Calibration:
        """The calibration with one more point, for an update from the guide's scores to `after`."""
        if effect.missing:
            return self
        count = guide.class_sizes
        gain = gain_by_class(guide.scores, after, guide.slices.classes)
        errors = np.empty(0)
        if (forecast := self.forecast(guide, effect)[0]) is not None:
            by_class = [forecast.per_class[k].delta - gain[k] / count[k] if count[k] else 1 for k in range(len(count))]
            errors = np.array([forecast.delta - gain.sum() / count.sum(), *by_class])
        kept = ends if self.paper else ()
        point = Point(self._signal(guide, effect), gain, count, _extent(effect), errors, tuple(guide.sizes), *kept)
        return replace(self, points=(*self.points, point)[-window:])

    def on_past(self, guide: Guide, rerun: Callable[[], Rerun | None]) -> Calibration:
        """Refit on today's past. EF and counts add over samples, so earlier models run only the data added since."""
        points = tuple(point for point in self.points if len(point.count) == guide.slices.classes)
        if any(point.unseen(guide) for point in points) and (run := rerun()):
            points = tuple(point.extended(guide, run) for point in reversed(points))[::-1]
        return self if points == self.points else replace(self, points=points)


def _extent(effect: Effect) -> np.ndarray:
    return np.array([effect.distance, np.linalg.norm(effect.shifts)])
