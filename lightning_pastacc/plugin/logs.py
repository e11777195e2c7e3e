"""Reports as logged scalars, a long table, and TensorBoard charts."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_pastacc.core.files import as_cell
from lightning_pastacc.core.regression import Regression
from lightning_pastacc.core.results import Change, Report
from lightning_pastacc.plugin.backends import is_a

MAX_SCALAR_CLASSES = 50  # above this, classes are in the long table only
VERDICTS = {"adopt": 1.0, "undecided": 0.0, "reject": -1.0}
COLUMNS = ("update", "kind", "name", "samples", "ef", "estimated", "low", "high", "actual", "accuracy_before")


class Logs:
    """The step is the update's number, since `global_step` starts again with each Trainer."""

    def __init__(self, trainer: Any, prefix: str) -> None:
        self.trainer, self.prefix = trainer, prefix
        self.loggers = trainer.loggers if trainer.is_global_zero else []

    def estimate(self, report: Report) -> None:
        """Only the headline: the operator is waiting."""
        values: dict[str, Any] = {"update": report.update, "samples": report.samples}
        values |= _interval("estimated", report.estimated)
        values |= {
            "estimated_verdict": VERDICTS.get(report.verdict or ""),
            "seconds/estimate": report.timings["estimate"],
        }
        self.log(values, report.update)

    def live(self, report: Report, step: int, to_loggers: bool) -> None:
        self.log(_interval("live", report.estimated), step, to_loggers)

    def result(self, report: Report, history: Sequence[Report]) -> None:
        values: dict[str, float | None] = {"update": report.update, "verdict": VERDICTS.get(report.verdict or "")}
        values |= {f"seconds/{name}": seconds for name, seconds in report.timings.items() if name != "estimate"}
        if report.actual:
            values |= {"actual_delta": report.actual.delta, "accuracy_after": report.actual.after}
        if report.change:
            values["accuracy_before"] = report.change.before
        if report.cumulative:
            parts = [r.estimated for r in history if r.update in report.cumulative_updates]
            summed = sum(part.delta for part in parts if part) if parts and all(parts) else None
            values |= {"cumulative_actual_delta": report.cumulative.delta, "cumulative_estimated_delta": summed}
            values["accuracy_after"] = report.cumulative.after
        rows = list(_rows(report))
        classes = [row for row in rows if row["kind"] == "class"]
        names = {"ef": f"ef_{report.ef_kind}", "estimated": "estimated_delta", "actual": "actual_delta"}
        if len(classes) <= MAX_SCALAR_CLASSES:
            values |= {f"{name}/class_{row['name']}": row.get(key) for row in classes for key, name in names.items()}
        self.log(values, report.update)
        for folder in {_folder(logger) for logger in self.loggers} - {None}:
            _append(Path(str(folder)) / f"{self.prefix}_details.csv", rows)

    def charts(self, report: Report, regression: Regression | None, laid_out: set[str]) -> None:
        """Drawing takes longer than a small update, so the regression is drawn at first and then every tenth time."""
        for logger in (logger for logger in self.loggers if is_a(logger, "TensorBoardLogger")):
            if logger.log_dir not in laid_out:
                laid_out.add(logger.log_dir)
                logger.experiment.add_custom_scalars({self.prefix: self._layout()})
            if regression is not None and (len(regression.x) == 2 or report.update % 10 == 0):
                from lightning_pastacc.reporting.figures import regression_figure  # imports matplotlib

                logger.experiment.add_figure(f"{self.prefix}/regression", regression_figure(regression), report.update)
            logger.experiment.flush()

    def _layout(self) -> dict[str, list[Any]]:
        def tags(*names: str) -> list[str]:
            return [f"{self.prefix}/{name}" for name in names]

        lines = tags("estimated_delta$", "estimated_low$", "estimated_high$", "actual_delta$")
        return {
            "estimated, interval and actual": ["Multiline", lines],
            "estimate with its 95% interval": ["Margin", tags("estimated_delta", "estimated_low", "estimated_high")],
            "during training": ["Margin", tags("live_delta", "live_low", "live_high")],
        }

    def log(self, values: dict[str, Any], step: int, to_loggers: bool = True) -> None:
        metrics = {f"{self.prefix}/{name}": float(value) for name, value in values.items() if value is not None}
        headline = {name: value for name, value in metrics.items() if name.count("/") == 1}
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in headline.items()})
        for logger in self.loggers if to_loggers else []:
            logger.log_metrics(metrics, step)
            logger.save()
            if is_a(logger, "TensorBoardLogger"):
                logger.experiment.flush()


def _interval(name: str, change: Change | None) -> dict[str, float]:
    return {f"{name}_{field}": getattr(change, field) for field in ("delta", "low", "high")} if change else {}


def _rows(report: Report) -> Iterator[dict[str, Any]]:
    """One row for the whole past, each class and each data set."""
    nothing = Change(0, 0, 0)
    estimated, actual, best = report.estimated or nothing, report.actual or nothing, report.change or nothing
    keys: list[tuple[str, Any, Any, Any]] = [("all", "", report.estimated, report.actual)]
    keys += [("class", k, estimated.per_class.get(k), actual.per_class.get(k)) for k in best.per_class or report.ef]
    keys += [("dataset", as_cell(n), estimated.per_dataset.get(n), actual.per_dataset.get(n)) for n in best.per_dataset]
    for kind, name, guess, truth in keys:
        row = {"update": report.update, "kind": kind, "name": name, "ef": report.ef.get(name)}
        if guess:
            row |= {"estimated": guess.delta, "low": guess.low, "high": guess.high}
        if known := truth or guess:
            row |= {"actual": truth and truth.delta, "samples": known.size, "accuracy_before": known.before}
        yield row


def _folder(logger: Any) -> str | None:
    folder = logger.log_dir or logger.save_dir
    return None if not folder or "://" in str(folder) else str(folder)


def _append(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS)
        if not file.tell():
            writer.writeheader()
        writer.writerows(rows)
