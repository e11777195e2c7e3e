"""The figures of a run. Changes of accuracy are drawn in points."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_pastacc.core.methods.regression import Regression
from lightning_pastacc.core.results import Report
from lightning_pastacc.reporting.runs import Run

BLUE, RED, GREY = "#2a6fb0", "#c8402e", "#555555"
MAX_PANELS = 10


def _by_update(axes: Axes, label: str) -> None:
    axes.set(xlabel="update", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def estimates_figure(reports: Sequence[Report]) -> Figure:
    figure = Figure((10, 3.6), layout="constrained")
    series, scatter = figure.subplots(1, 2, width_ratios=(2, 1))
    estimates = [(r.update, r.estimated) for r in reports if r.estimated]
    actuals = [(r.update, r.actual) for r in reports if r.actual]
    series.axhline(0, color="#cccccc", linewidth=1)
    series.plot(
        [u for u, _ in actuals], [100 * c.delta for _, c in actuals], "o", color=RED, fillstyle="none", label="actual"
    )
    series.plot([u for u, _ in estimates], [100 * c.delta for _, c in estimates], ".", color=BLUE, label="estimated")
    bars = np.array([(u, 100 * c.low, 100 * c.high) for u, c in estimates if c.high - c.low < 0.999]).reshape(-1, 3)
    series.vlines(*bars.T, color=BLUE, alpha=0.25, linewidth=3, label="95% interval")
    for report in (report for report in reports if report.verdict == "reject"):
        series.axvspan(report.update - 0.4, report.update + 0.4, color=RED, alpha=0.1, linewidth=0)
    _by_update(series, "change of past accuracy, points")
    series.legend(ncols=3, frameon=False, loc="lower left", bbox_to_anchor=(0, 1))

    both = [(r.estimated.per_class, r.actual.per_class) for r in reports if r.estimated and r.actual]
    points = np.array([(a[k].delta, e[k].delta) for e, a in both for k in a if k in e]).reshape(-1, 2)
    scatter.axline((0, 0), slope=1, color="#cccccc", linewidth=1)
    scatter.plot(*100 * points.T, ".", color=BLUE, alpha=0.4, markersize=4, rasterized=True)
    scatter.set(xlabel="actual, points", ylabel="estimated, points")
    scatter.set_title("each class in each update" if both else "no update is verified yet", fontsize=10)
    return figure


def new_data_figure(run: Run) -> Figure:
    figure = Figure((10, 2.8), layout="constrained")
    axes, accuracy = figure.subplots(), 100 * np.array(list(run.new_data.values()))
    axes.plot(list(run.new_data), accuracy[:, 0], ".-", color=GREY, linewidth=1, label="new data, before")
    axes.plot(list(run.new_data), accuracy[:, 1], ".-", color=BLUE, linewidth=1, label="new data, after")
    past = [(r.update, r.change.after) for r in run.reports if r.change and r.change.after is not None]
    axes.plot([u for u, _ in past], [100 * after for _, after in past], color=RED, label="past, after")
    _by_update(axes, "accuracy, %")
    axes.legend(ncols=3, frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    return figure


def regression_figure(
    regression: Regression, latest: tuple[np.ndarray, np.ndarray] | None = None, name: Callable[[int], str] = str
) -> Figure:
    """Figures 4 and 7 of the paper, for the first classes: the kept points, their line, and the latest (x, y)."""
    labels = np.flatnonzero(np.abs(regression.x).sum(0))[:MAX_PANELS]
    columns = int(np.clip(len(labels), 1, 5))
    rows = max(1, -(-len(labels) // columns))
    figure = Figure((max(5, 2.2 * columns), 2.1 * rows + 0.8), layout="constrained")
    for place, k in enumerate(labels, 1):
        axes, kept = figure.add_subplot(rows, columns, place), regression.kept[:, k]
        axes.plot(regression.x[kept, k], 100 * regression.y[kept, k], "k.", markersize=3, label="earlier updates")
        axes.plot(regression.x[kept, k], 100 * regression(regression.x)[kept, k], "k-", linewidth=1)
        if latest:
            axes.plot(latest[0][k], 100 * regression(latest[0])[k], "^", color=BLUE, label="latest, estimated")
            axes.plot(latest[0][k], 100 * latest[1][k], "s", color=RED, fillstyle="none", label="latest, actual")
        axes.set_title(f"class {name(int(k))[:20]}", fontsize=10, parse_math=False)
        axes.locator_params(nbins=3)
        if place == 1:
            figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("signal from the weights, per sample", fontsize=10)
    figure.supylabel("change of accuracy, points", fontsize=10)
    return figure


def _paper_regression(run: Run) -> Figure:
    x, y = np.array(run.paper["x"]), np.array(run.paper["y"])
    return regression_figure(Regression.trimmed(x[:-1], y[:-1]), (x[-1], y[-1]), run.class_name)


def r2_figure(run: Run) -> Figure:
    """Figure 5 of the paper."""
    figure = Figure((10, 2.6), layout="constrained")
    axes, r2 = figure.subplots(), run.paper["r2_by_update"]
    axes.plot(list(r2), list(r2.values()), color=BLUE)
    axes.set_ylim(0, 1.03)
    _by_update(axes, "gradsum, in-sample R²")
    return figure


def time_figure(run: Run) -> Figure:
    """Figure 6 of the paper."""
    figure = Figure((10, 2.8), layout="constrained")
    axes = figure.subplots()
    for method, reports in run.histories.items():
        timed = {r.update: r.timings["estimate"] for r in reports if "estimate" in r.timings}
        axes.plot(list(timed), list(timed.values()), ".-", linewidth=1, label=method)
    axes.plot(list(run.test_seconds), list(run.test_seconds.values()), "ks-", linewidth=1, label="trainer.test")
    axes.set_yscale("log")
    _by_update(axes, "seconds to the answer")
    axes.legend(ncols=4, frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    return figure


def figures_of(run: Run) -> dict[str, Figure]:
    figures = {"estimated_vs_actual": estimates_figure(run.reports)}
    if run.new_data:
        figures["new_data"] = new_data_figure(run)
    if len(run.test_seconds) > 1:
        figures["time"] = time_figure(run)
    if run.paper:
        figures |= {"regression": _paper_regression(run), "r2_by_update": r2_figure(run)}
    return figures


def save_figures(run: Run, folder: Path) -> list[Path]:
    files = {folder / f"{name}.png": figure for name, figure in figures_of(run).items()}
    for file, figure in files.items():
        figure.savefig(file, dpi=110)
    return list(files)
