"""What a series of updates did to each data set."""

from collections.abc import Sequence

import pandas as pd

from lightning_pastacc.core.results import Report


def forgetting(history: Sequence[Report]) -> pd.DataFrame:
    """One row for each data set of the latest update, as fractions. A rejected update counts only if another
    carried on from it.

    `transfer` (backward transfer) is today's accuracy less that when the data set joined the past. `forgetting` is
    the best accuracy that it has had less today's. `exact` is false where today's rests on estimates.
    """
    starts = {report.weights_before for report in history}

    def carried_on(report: Report) -> bool:
        return not report.rolled_back and report.weights_before != report.weights_after in starts

    kept = [report for report in history if report.verdict != "reject" or carried_on(report)]
    rows = {}
    for name, joined in history[-1].joined.items() if history else ():
        curve, exact = [joined], True
        for report in (report for report in kept if name in report.joined):
            change = report.cumulative or report.change
            if part := change.per_dataset.get(name) if change else None:
                curve.append(curve[-1] + part.delta if part.after is None else part.after)
            exact = bool(part and part.exact and (exact or part.after is not None))
        rows[name] = joined, curve[-1], curve[-1] - joined, max(curve) - curve[-1], exact
    return pd.DataFrame.from_dict(rows, orient="index", columns=["joined", "now", "transfer", "forgetting", "exact"])
