"""The earlier updates that a weights-only method learns from, and its forecast for the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.effect import Effect
from lightning_pastacc.core.margins import Reading
from lightning_pastacc.core.measuring import Measurer
from lightning_pastacc.core.regression import Regression
from lightning_pastacc.core.results import Change
from lightning_pastacc.core.tally import Groups
from lightning_pastacc.core.weights import Weights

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


@dataclass(frozen=True, eq=False)
class Trail:
    paper: bool
    points: tuple[Point, ...] = ()

    @cached_property
    def regression(self) -> Regression | None:
        if len(self.points) < 2:
            return None
        signal, gain, count = (
            np.stack([getattr(p, name) for p in self.points]) for name in ("signal", "gain", "count")
        )
        return (Regression.trimmed if self.paper else Regression.pooled)(signal / count.clip(1), gain / count.clip(1))

    @cached_property
    def reach(self) -> tuple[np.ndarray, np.ndarray] | None:
        """(95% radius, usual extent). The next of n exchangeable errors passes the k-th smallest with probability
        1 - k / (n + 1), so a radius needs 19 forecasts, and a class that is newer than them has none."""
        errors = [np.abs(point.errors) for point in self.points if len(point.errors)]
        k = math.ceil(0.95 * (len(errors) + 1))
        if k > len(errors):
            return None
        return np.sort(errors, axis=0)[k - 1], np.quantile([point.extent for point in self.points], 0.9, axis=0)

    def forecast(self, base: Baseline, effect: Effect) -> tuple[Change | None, str]:
        """(the estimate, why there is none or why its interval spans every possible value)."""
        if effect.missing:
            return None, effect.missing
        if self.regression is None:
            return None, f"No estimate yet: this method needs two earlier updates, and has {len(self.points)}."
        size, right = (
            base.cells.members[: 1 + base.classes] @ v for v in (np.ones(len(base.cells.size)), base.cells.right)
        )
        gains = self.regression(self._signal(base, effect) / size[1:].clip(1)) * size[1:]
        gains = gains.clip(-right[1:], (size - right)[1:])
        delta, radius, why = np.append(gains.sum(), gains), np.ones(len(size)), ""
        if self.reach is None:
            why = "The interval spans every possible value until 19 forecasts have been checked."
        elif (_extent(effect) > UNLIKE * self.reach[1]).any():
            why = "This update is unlike the earlier ones, so the interval spans every possible value."
        else:
            radius = self.reach[0]
        # an interval of no width would pass for an exact result: allow at least one sample
        low, high = (delta + np.maximum(radius * size, 1) * [[-1], [1]]).clip(-right, size - right)
        return Groups(base.classes, {}).change(size, delta=delta, low=low, high=high, before=right), why

    def _signal(self, base: Baseline, effect: Effect) -> np.ndarray:
        return effect.sums if self.paper else effect.crossings(base)

    def after_update(self, base: Baseline, new: Baseline, effect: Effect, window: int) -> "Trail":
        if effect.missing:
            return self
        count = base.class_sizes
        gain = _right(new.reading, base.classes) - _right(base.reading, base.classes)
        errors = np.empty(0)
        if (forecast := self.forecast(base, effect)[0]) is not None:
            by_class = [forecast.per_class[k].delta - gain[k] / count[k] if count[k] else 1 for k in range(len(count))]
            errors = np.array([forecast.delta - gain.sum() / count.sum(), *by_class])
        weights = (base.weights, new.weights) if self.paper else ()
        point = Point(self._signal(base, effect), gain, count, _extent(effect), errors, tuple(base.sizes), *weights)
        return replace(self, points=(*self.points, point)[-window:])

    def on_past(self, measurer: Measurer, base: Baseline) -> "Trail":
        """Refit on today's past. EF and counts add over samples, so earlier models run only the data added since."""
        usable = [
            p
            for p in self.points
            if len(p.count) == base.classes and not base.weights.mismatch(p.after or base.weights)
        ]
        known: dict[tuple[str, tuple[str, ...]], Reading] = {}
        points = tuple(_extended(point, measurer, base, known) for point in reversed(usable))[::-1]
        return self if points == self.points else replace(self, points=points)


def _extended(
    point: Point, measurer: Measurer, base: Baseline, known: dict[tuple[str, tuple[str, ...]], Reading]
) -> Point:
    added = tuple(name for name in base.sizes if name not in point.seen)
    if point.before is None or point.after is None or not added:
        return point
    indices = measurer.past.indices(added)
    after = known.get((point.after.fingerprint, added)) or measurer.reread(base, point.after, indices)
    signal, before = _ef(measurer, base, point.before, point.after, indices)
    known[point.before.fingerprint, added] = before  # it is the model that the update before ended with
    gain = _right(after, base.classes) - _right(before, base.classes)
    count = np.bincount(before.labels, minlength=base.classes)
    return replace(
        point, signal=point.signal + signal, gain=point.gain + gain, count=point.count + count, seen=point.seen + added
    )


def _ef(
    measurer: Measurer, base: Baseline, before: Weights, after: Weights, indices: np.ndarray
) -> tuple[np.ndarray, Reading]:
    """With ΔW known, one forward-mode pass gives every class's EF. Not every layer has one; then backward passes do."""
    changed = {name.replace("running_mean", part) for name in after.changed_from(before) for part in ("weight", "bias")}
    names: Sequence[str] = [name for name in measurer.backend.parameters if name in changed]
    steps, labels = measurer.steps(before, after, names), base.reading.labels[indices]
    measurer.use(before)
    try:
        slopes, reading = measurer.reader.slopes(indices, measurer.method.score, steps)
        return np.bincount(labels, np.nan_to_num(slopes), base.classes), reading
    except NotImplementedError:
        ef = torch.zeros(base.classes, dtype=torch.float64)

        def add(label: int, gradient: dict[str, torch.Tensor | None], factor: float) -> None:
            ef[label] += factor * sum(float((g.cpu() * steps[n]).sum()) for n, g in gradient.items() if g is not None)

        reading = measurer.reader.gradients(indices, labels, np.ones(len(indices)), measurer.method.score, names, add)
        measurer.backend.ranks.sum(ef)
        return np.nan_to_num(ef.numpy()), reading


def _right(reading: Reading, classes: int) -> np.ndarray:
    return np.bincount(reading.labels[reading.right], minlength=classes)


def _extent(effect: Effect) -> np.ndarray:
    return np.array([effect.distance, np.linalg.norm(effect.shifts)])
