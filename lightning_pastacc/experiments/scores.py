"""How good the estimates of a run were."""

from collections.abc import Sequence

import numpy as np
from sklearn.metrics import r2_score

from lightning_pastacc.core.methods.regression import Regression
from lightning_pastacc.core.results import Change

WARM_UP = 20  # updates that a weights-only method gets to learn from, if the run is long enough


def score(pairs: Sequence[tuple[Change, Change]]) -> dict[str, float]:
    """From (estimated, actual) pairs, with no outlier left out. R² is the mean over the classes that ever changed."""
    if not pairs:
        return {}
    labels = sorted({label for _, actual in pairs for label in actual.per_class})
    classes = [[(e.per_class[k], a.per_class[k]) for e, a in pairs if k in a.per_class] for k in labels]
    deltas = [np.array([(actual.delta, estimated.delta) for estimated, actual in own]).T for own in classes]
    r2 = [r2_score(actual, estimated) for actual, estimated in deltas if np.ptp(actual) > 0]
    return {
        **({"r2": float(np.mean(r2))} if r2 else {}),
        "rmse": float(np.sqrt(np.mean([(estimated.delta - actual.delta) ** 2 for estimated, actual in pairs]))),
        "coverage": _coverage(pairs),
        "class_coverage": _coverage([pair for own in classes for pair in own]),
        "worst_class_coverage": min(map(_coverage, classes)),
        "width": float(np.mean([estimated.high - estimated.low for estimated, _ in pairs])),
        "draws": len(pairs),
    }


def _coverage(pairs: Sequence[tuple[Change, Change]]) -> float:
    return sum(estimated.covers(actual.delta) for estimated, actual in pairs) / len(pairs)


def no_change(actual: Change) -> Change:
    """The rival that takes no time at all."""
    return Change(0, 0, 0, per_class=dict.fromkeys(actual.per_class, Change(0, 0, 0)))


def in_sample(regression: Regression) -> dict[int, float]:
    """R² for each class as the paper scores it: on the points that the line was fitted to, without the outliers."""
    fitted, kept = regression(regression.x), regression.kept
    columns = ((k, regression.y[kept[:, k], k], fitted[kept[:, k], k]) for k in range(kept.shape[1]))
    return {k: float(r2_score(y, line)) for k, y, line in columns if len(y) > 1 and np.ptp(y) > 0}
