"""Rank candidates on each data set, and measure how far the rankings lie apart."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lightning_pastacc.experiments.tables import Table, read_table
from lightning_pastacc.profiling.features import epoch_at, last_accuracy
from lightning_pastacc.profiling.records import Record

METRICS = ("euclidean", "kendall")
COLUMNS = ("dataset", "candidate", "score")
LOWER_IS_BETTER = ("loss", "epochs")


def rank_distance(a: ArrayLike, b: ArrayLike, metric: str = "euclidean") -> float:
    """The `"euclidean"` distance of two rank vectors, or the `"kendall"` one: the pairs in opposite order.

    A pair that either vector ties is not in opposite order.

    >>> rank_distance([3, 4, 1, 2], [1, 2, 3, 4], "euclidean"), rank_distance([3, 4, 1, 2], [1, 2, 3, 4], "kendall")
    (4.0, 4.0)
    """
    first, second = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    if first.ndim != 1 or first.shape != second.shape or not np.isfinite(np.stack([first, second])).all():
        raise ValueError(
            f"Cannot compare the ranks {first} and {second}. Give both one finite rank for each candidate."
        )
    if metric == "euclidean":
        return float(np.linalg.norm(first - second))
    if metric == "kendall":
        return float(((first[:, None] < first) & (second[:, None] > second)).sum())
    raise ValueError(f"metric must be one of {METRICS}, not {metric!r}.")


def rank(scores: pd.DataFrame, higher_is_better: bool) -> pd.DataFrame:
    """Data sets × candidates, with 1 for the best. Ties share their mean rank, and NaN (a diverged run) is last."""
    return scores.rank(axis="columns", ascending=not higher_is_better, na_option="bottom")


def distances(ranks: pd.DataFrame, metric: str) -> pd.DataFrame:
    vectors = ranks.to_numpy()
    return pd.DataFrame([[rank_distance(a, b, metric) for b in vectors] for a in vectors], ranks.index, ranks.index)


def group_distances(between: pd.DataFrame, groups: Mapping[str, Sequence[str]]) -> dict[str, float]:
    """The mean over pairs of different data sets, within each group and between each two."""
    means = {}
    for first, second in itertools.combinations_with_replacement(groups, 2):
        pairs = [between.at[a, b] for a, b in itertools.product(groups[first], groups[second]) if a != b]
        name = f"within {first}" if first == second else f"between {first} and {second}"
        means[name] = pd.Series(pairs, dtype=float).mean()
    return means


def criteria(record: Record) -> dict[str, float | None]:
    """The paper's five scores of a run. The percents are of the epochs that this run trained."""
    return {
        **{f"accuracy at {p}%": last_accuracy([record], epoch_at(p, record.epochs))[0] for p in (20, 75)},
        "final accuracy": record.final_accuracy,
        "loss": record.curve("val_loss")[-1],
        "epochs": record.epochs,
    }


def read_scores(
    path: str | Path, best: str | None = None, header: bool | None = None, decimal: str | None = None
) -> tuple[pd.DataFrame, bool]:
    """(data sets × candidates, whether higher is better), from a CSV with one row for each pair."""
    table = read_table(path, header, decimal)
    dataset, candidate, score = _columns(table)
    if best is None and score.casefold() in ("score", "accuracy"):
        best = "highest"
    if best not in ("highest", "lowest"):
        raise ValueError(f"{path}: which {score!r} is best? Set scores.best=highest or scores.best=lowest.")
    pairs = pd.MultiIndex.from_arrays([table.text(dataset), table.text(candidate)], names=COLUMNS[:2])
    if pairs.has_duplicates:
        pair = pairs[pairs.duplicated()][0]
        lines = table.cells.index[pairs.isin([pair])].tolist()
        raise ValueError(f"{path}, lines {lines}: data set {pair[0]!r} scores {pair[1]!r} more than once. Keep one.")
    scores = table.numbers(score).set_axis(pairs).unstack().loc[pairs.unique(0), pairs.unique(1)]
    for row, column in np.argwhere(scores.isna()):
        raise ValueError(
            f"{path}: data set {scores.index[row]!r} has no score for {scores.columns[column]!r}. "
            "Add that row, or check the spelling of both names."
        )
    return scores, best == "highest"


def _columns(table: Table) -> list[str]:
    """Columns are found by name. In a table of three, those with other names take the other roles in order."""
    if len(table.cells.columns) != len(COLUMNS):
        return [table.column(role) for role in COLUMNS]
    named = [table.find(role) for role in COLUMNS]
    others = (name for name in table.cells if name not in named)
    return [name or next(others) for name in named]
