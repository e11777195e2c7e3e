"""Score forecasts, and their rivals, on configurations that they have not seen."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import kendalltau

from lightning_pastacc.profiling import features
from lightning_pastacc.profiling.forecasts import (
    boost,
    configurations,
    final_accuracies,
    folds,
    horizon,
    predict,
    predict_interval,
)
from lightning_pastacc.profiling.records import Record

PERCENTS = (5, 10, 25, 50, 75, 100)


def cross_forecasts(
    sweep: Sequence[Record], percents: Sequence[float] = PERCENTS, fold_count: int = 10, confidence: float = 0.95
) -> pd.DataFrame:
    """A row for each run, method and percent of training. Only the method "forecast" has an interval."""
    final, groups = final_accuracies(sweep), configurations(sweep)
    if fold_count < 2 or not all(0 < percent <= 100 for percent in percents):
        raise ValueError(f"Scoring needs 2 or more folds and percents up to 100, not {fold_count} and {percents}.")
    parts = []
    for percent in percents:
        epoch = features.epoch_at(percent, horizon(sweep))
        seen = epoch / horizon(sweep)
        inputs, last = features.combined(sweep, epoch), features.last_accuracy(sweep, epoch)
        rivals = {
            "curve alone": (features.curve(sweep, epoch), seen),
            "hyperparameters alone": (features.hyperparameters(sweep), 0),
            "paper's features alone": (features.weights(sweep, epoch), 0),
        }
        for held in folds(groups, fold_count):
            ours = predict_interval(inputs[~held], final[~held], groups[~held], inputs[held], seen, confidence)
            shared = {"percent": percent, "epoch": epoch, "run": np.flatnonzero(held), "final": final[held]}
            others = {
                "boosting alone": boost(inputs[~held], final[~held], inputs[held]),
                **{name: predict(x[~held], final[~held], x[held], s)[0] for name, (x, s) in rivals.items()},
                "last validation accuracy": last[held],
                "mean": final[~held].mean(),
            }
            parts.append(pd.DataFrame({"method": "forecast", **shared, **vars(ours)}))
            parts += [pd.DataFrame({"method": name, **shared, "accuracy": value}) for name, value in others.items()]
    return pd.concat(parts, ignore_index=True)


def score(forecasts: pd.DataFrame) -> pd.DataFrame:
    """Relative RMSE (over the mean final accuracy) and Kendall's τ, and the intervals' coverage and mean width."""
    return forecasts.groupby(["method", "percent", "epoch"], sort=False).apply(_scores, include_groups=False)


def _scores(rows: pd.DataFrame) -> pd.Series:
    final, accuracy = rows["final"], rows["accuracy"]
    inside = (rows["low"] <= final) & (final <= rows["high"])
    return pd.Series(
        {
            "relative_rmse": np.sqrt(np.mean((accuracy - final).to_numpy() ** 2)) / final.mean(),
            "kendall_tau": kendalltau(accuracy, final).statistic,
            "coverage": inside.where(rows["low"].notna()).astype(float).mean(),
            "width": (rows["high"] - rows["low"]).mean(),
        }
    )
