"""The tables and figures of `pastacc-profile`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_pastacc.core.files import as_cell, write_atomically

LABEL_LENGTH = 24


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.to_string(float_format='{:.3g}'.format)}")


def save_table(table: pd.DataFrame, path: Path) -> None:
    def safe(value: Any) -> Any:
        return as_cell(value) if isinstance(value, str) else value

    write_atomically(path, table.map(safe).rename(index=safe, columns=safe).to_csv().encode())


def forecasts_figure(forecasts: pd.DataFrame, scores: pd.DataFrame) -> Figure:
    """Each method's scores by percent of training, and the earliest forecasts against the final accuracy."""
    figure = Figure((12, 4.2), layout="constrained")
    error, order, scatter = figure.subplots(1, 3)
    for method, rows in scores.reset_index().groupby("method", sort=False):
        style: dict[str, Any] = {"color": "black", "linewidth": 2.5} if method == "forecast" else {"linewidth": 1}
        error.plot(rows["percent"], rows["relative_rmse"], ".-", label=method, **style)
        order.plot(rows["percent"], rows["kendall_tau"], ".-", **style)
    error.set(xlabel="training seen, %", ylabel="relative RMSE", ylim=(0, None))
    order.set(xlabel="training seen, %", ylabel="Kendall's τ", ylim=(0, 1))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)

    earliest = forecasts["percent"].min()
    ours = forecasts[(forecasts["method"] == "forecast") & (forecasts["percent"] == earliest)]
    scatter.axline((0, 0), slope=1, color="#cccccc", linewidth=1)
    scatter.vlines(ours["final"], ours["low"], ours["high"], color="black", alpha=0.15)
    scatter.plot(ours["final"], ours["accuracy"], "k.", markersize=4)
    scatter.set(xlabel="final accuracy", ylabel=f"forecast at {earliest}%, with its interval", xlim=(0, 1), ylim=(0, 1))
    return figure


def rankings_figure(ranks: Mapping[str, pd.DataFrame], between: Mapping[tuple[str, str], pd.DataFrame]) -> Figure:
    """A row of heat maps for each criterion: the ranks, then each kind of distance."""
    side = 1.8 + 0.35 * max(next(iter(ranks.values())).shape)
    figure = Figure((3.3 * side, side * len(ranks)), layout="constrained")
    for row, (criterion, table) in zip(figure.subplots(len(ranks), 3, squeeze=False), ranks.items()):
        _heat_map(row[0], table, f"rank by {criterion}", "Blues_r")
        for axes, metric in zip(row[1:], (metric for name, metric in between if name == criterion)):
            _heat_map(axes, between[criterion, metric], f"{metric.capitalize()} distance", "Oranges")
    return figure


def _heat_map(axes: Axes, table: pd.DataFrame, title: str, colours: str) -> None:
    image = axes.imshow(table.to_numpy(), cmap=colours, aspect="auto")
    for (row, column), value in np.ndenumerate(table.to_numpy()):
        dark = sum(image.cmap(image.norm(value))[:3]) < 1.5
        axes.text(column, row, f"{round(value, 1):g}", ha="center", va="center", color="white" if dark else "black")
    columns, rows = ([str(name)[:LABEL_LENGTH] for name in names] for names in (table.columns, table.index))
    axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.set_title(title, fontsize=10)
