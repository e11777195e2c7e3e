"""What a series of updates did to each data set."""

from collections.abc import Sequence

import pandas as pd

from lightning_pastacc.core.results import Report


def forgetting(history: Sequence[Report]) -> pd.DataFrame:
    """One row for each data set, as fractions, from the updates that were not rolled back.

    `transfer` (backward transfer) is today's accuracy less that when the data set joined the past. `forgetting` is
    the best accuracy that it has had less today's. `exact` is false where either rests on an estimate.
    """
    curves: dict[str, list[float]] = {}
    exact: dict[str, bool] = {}
    sizes: dict[str, int] = {}
    for report in history:
        change = report.cumulative or report.change
        for name, part in change.per_dataset.items() if change else ():
            curve = curves.setdefault(name, [])
            if part.before is not None and not (report.cumulative and curve):
                curve.append(part.before)
            if curve and not report.rolled_back:
                curve.append(curve[-1] + part.delta if part.after is None else part.after)
                exact[name] = exact.get(name, True) and part.exact
            sizes[name] = part.size
    rows = {
        name: (sizes[name], curve[0], curve[-1], curve[-1] - curve[0], max(curve) - curve[-1], exact.get(name, True))
        for name, curve in curves.items()
        if curve
    }
    columns = ["samples", "joined", "now", "transfer", "forgetting", "exact"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)
