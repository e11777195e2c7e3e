"""Forecast final accuracy from the first epochs, by learning from a sweep's finished runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor, VotingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_pastacc.profiling.features import as_logit, combined, from_logit, identity
from lightning_pastacc.profiling.records import Record

MIN_CONFIGURATIONS = 8
CALIBRATION_FOLDS = 5
MIN_SPREAD = 0.01  # runs that look alike still differ by chance


@dataclass(frozen=True, eq=False)
class Forecast:
    """One entry for each run."""

    accuracy: np.ndarray
    low: np.ndarray
    high: np.ndarray


def forecast(sweep: Sequence[Record], runs: Sequence[Record], epoch: int, confidence: float = 0.95) -> Forecast:
    """The final accuracy of `runs`, from their first `epoch` epochs.

    The interval is conformal. Each configuration of the sweep is forecast without its own runs, and its error is
    divided by the disagreement among the trees; a quantile of those ratios scales the disagreement on `runs`. It
    holds for runs that are like the sweep's, and spans 0 to 1 if the sweep is too small for the `confidence`.
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence}.")
    final = final_accuracies(sweep)
    if not runs or epoch < 1 or any(run.epochs < epoch and not _stopped_early(run, sweep) for run in runs):
        raise ValueError(f"Cannot forecast from epoch {epoch}. Give runs that have all trained for that many epochs.")
    inputs = combined([*sweep, *runs], epoch)
    known, new, seen = inputs[: len(sweep)], inputs[len(sweep) :], min(1, epoch / horizon(sweep))
    return predict_interval(known, final, configurations(sweep), new, seen, confidence)


def predict_interval(
    known: np.ndarray, final: np.ndarray, groups: np.ndarray, new: np.ndarray, seen: float, confidence: float
) -> Forecast:
    ratios = np.zeros(len(final))
    for held in folds(groups, CALIBRATION_FOLDS):
        accuracy, spread = predict(known[~held], final[~held], known[held], seen)
        ratios[held] = np.abs(accuracy - final[held]) / spread
    worst = np.sort(pd.Series(ratios).groupby(groups).max())
    rank = math.ceil((len(worst) + 1) * confidence)
    accuracy, spread = predict(known, final, new, seen)
    margin = spread * (worst[rank - 1] if rank <= len(worst) else math.inf)
    return Forecast(accuracy, np.maximum(accuracy - margin, 0), np.minimum(accuracy + margin, 1))


def predict(known: np.ndarray, final: np.ndarray, new: np.ndarray, seen: float) -> tuple[np.ndarray, np.ndarray]:
    """(accuracy, how much the trees disagree on it).

    Gradient boosting is averaged with extra trees and a Gaussian process, which order near-equal runs better.
    They learn the final logit less `seen` times the first feature, which is the latest accuracy's logit: the more
    of the training has been `seen`, the less is left to learn. Features without the curve take `seen=0`.
    """
    kernel = Matern(2.5 * math.sqrt(known.shape[1]), nu=2.5)
    model = VotingRegressor(
        [
            ("boosting", _boosting()),
            ("trees", ExtraTreesRegressor(50, max_features=0.5, random_state=0)),
            ("process", GaussianProcessRegressor(kernel, alpha=0.003, optimizer=None, normalize_y=True)),
        ]
    )
    known_start, start = (seen * np.nan_to_num(inputs[:, 0]) for inputs in (known, new))
    known, new = _prepared(known, new)
    model.fit(known, as_logit(final) - known_start)
    trees = [from_logit(start + tree.predict(new)) for tree in model.named_estimators_["trees"].estimators_]
    return from_logit(start + model.predict(new)), np.std(trees, axis=0) + MIN_SPREAD


def boost(known: np.ndarray, final: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Gradient boosting alone, as in the paper."""
    known, new = _prepared(known, new)
    return from_logit(_boosting().fit(known, as_logit(final)).predict(new))


def final_accuracies(sweep: Sequence[Record]) -> np.ndarray:
    """Refuses a sweep whose runs cannot be compared."""
    final = np.array([record.final_accuracy for record in sweep], dtype=float)
    if np.isnan(final).any():
        raise ValueError(
            f"{np.isnan(final).sum()} of the sweep's {len(sweep)} runs have no final accuracy. Finish them, or pass "
            "[record for record in records if record.final_accuracy is not None]."
        )
    if ((final < 0) | (final > 1)).any():
        raise ValueError(f"Final accuracies run from {final.min()} to {final.max()}. Log fractions, from 0 to 1.")
    for field in ("max_epochs", "final_metric"):
        if len(values := {getattr(record, field) for record in sweep}) > 1:
            raise ValueError(f"The sweep mixes runs whose {field} is {values}. Keep the runs of one kind.")
    if (count := len(set(configurations(sweep)))) < MIN_CONFIGURATIONS:
        raise ValueError(
            f"The sweep has {count} different configurations, and a forecast needs {MIN_CONFIGURATIONS}. "
            "Widen the grid, or give each WeightProfiler its run's config."
        )
    return final


def horizon(sweep: Sequence[Record]) -> int:
    return max(record.epochs for record in sweep)


def configurations(records: Sequence[Record]) -> np.ndarray:
    """A number for each run, shared by the runs of one configuration."""
    return np.unique([identity(record.config) for record in records], return_inverse=True)[1]


def folds(groups: np.ndarray, count: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Masks of held-out runs. All the runs of a configuration are held out together."""
    names = np.random.default_rng(seed).permutation(np.unique(groups))
    return (np.isin(groups, part) for part in np.array_split(names, min(count, len(names))))


def _stopped_early(run: Record, sweep: Sequence[Record]) -> bool:
    return run.finished and run.max_epochs == sweep[0].max_epochs


def _boosting() -> GradientBoostingRegressor:
    return GradientBoostingRegressor(learning_rate=0.06, max_depth=4, subsample=0.7, max_features=0.3, random_state=0)


def _prepared(known: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a diverged run or a missing bias leaves undefined becomes the median, and a flag."""
    known, new = (np.where(np.isfinite(inputs), inputs, np.nan) for inputs in (known, new))
    imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
    steps = make_pipeline(imputer, StandardScaler()).fit(known)
    return steps.transform(known), steps.transform(new)
