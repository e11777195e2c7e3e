"""Lines from a weights-only signal to the change of accuracy, one for each class."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Regression:
    """`x`, `y` and `kept` are (updates × classes); `kept` is false for the outliers that the fit left out."""

    x: np.ndarray
    y: np.ndarray
    kept: np.ndarray
    slope: np.ndarray
    intercept: np.ndarray

    @classmethod
    def trimmed(cls, x: np.ndarray, y: np.ndarray) -> Regression:
        """The paper's fit: least squares, without the points that are IQR outliers on either axis."""
        kept = _inliers(x) & _inliers(y)
        mean_x, mean_y = ((kept * v).sum(0) / kept.sum(0).clip(1) for v in (x, y))
        slope = _ratio((kept * (x - mean_x) * (y - mean_y)).sum(0), (kept * (x - mean_x) ** 2).sum(0))
        return cls(x, y, kept, slope, mean_y - slope * mean_x)

    @classmethod
    def pooled(cls, x: np.ndarray, y: np.ndarray, count: np.ndarray) -> Regression:
        """For a signal that is in units of accuracy already: through zero, each slope held to the common one.

        `count` is the samples behind each point. The common slope counts for ten updates and one flipped sample, and
        is itself held to 1 by one sample: a flip that falls on a signal near zero would else give a huge slope.
        Outliers of x are left out, so that one wild update does not set it.
        """
        kept = _inliers(np.abs(x).sum(1, keepdims=True)) & np.ones_like(x, bool)
        weight = kept * count.astype(float) ** 2  # so that the sums are in samples
        xx = (weight * x * x).sum(0)
        xy = (weight * x * y).sum(0)
        common = (xy.sum() + 1) / (xx.sum() + 1)
        prior = 10 * xx / len(x) + 1
        slope = (xy + prior * common) / (xx + prior)
        return cls(x, y, kept, slope, np.zeros_like(slope))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.intercept + self.slope * x


def _inliers(values: np.ndarray) -> np.ndarray:
    """An axis whose IQR is zero is not trimmed: every update that changed anything would be an outlier."""
    low, high = np.quantile(values, [0.25, 0.75], axis=0)
    return (low == high) | ((values >= low - 1.5 * (high - low)) & (values <= high + 1.5 * (high - low)))


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b > 0, a / np.where(b > 0, b, 1), 0.0)
