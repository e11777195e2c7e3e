"""Reports as logged scalars."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_pastacc.core.results import Change, Report
from lightning_pastacc.core.training_run import contained
from lightning_pastacc.plugin.compat import is_a, wandb_name
from lightning_pastacc.plugin.details import append_details, detail_rows, local_folder
from lightning_pastacc.plugin.namespaces import Trainer

MAX_SCALAR_CLASSES = 50  # above this, classes are in the long table only
VERDICTS = {"adopt": 1.0, "undecided": 0.0, "reject": -1.0}


class Logs:
    """The step is the update's number, since `global_step` starts again with each Trainer."""

    def __init__(self, trainer: Trainer, prefix: str) -> None:
        self.trainer = trainer
        self.prefix = prefix
        self.loggers: list[Any] = trainer.loggers if trainer.is_global_zero else []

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
        self.log(_interval("live", report.estimated), step, to_loggers, axis="live_step")

    def result(self, report: Report, history: Sequence[Report]) -> None:
        values: dict[str, float | None] = {"update": report.update, "verdict": VERDICTS.get(report.verdict or "")}
        values |= {f"seconds/{name}": seconds for name, seconds in report.timings.items() if name != "estimate"}
        if "refine" in report.timings:
            values |= _interval("refined", report.estimated)
        if report.actual:
            values |= {"actual_delta": report.actual.delta, "accuracy_after": report.actual.after}
        if report.change:
            values["accuracy_before"] = report.change.before
        if report.since_adopted:
            values["since_adopted_delta"] = report.since_adopted.delta
        if report.cumulative:
            parts = [r.estimated for r in history if r.update in report.cumulative_updates]
            summed = sum(part.delta for part in parts if part) if parts and all(parts) else None
            values |= {"cumulative_actual_delta": report.cumulative.delta, "cumulative_estimated_delta": summed}
            values["accuracy_after"] = report.cumulative.after
        rows = list(detail_rows(report))
        classes = [row for row in rows if row["kind"] == "class"]
        names = {"ef": f"ef_{report.ef_kind}", "estimated": "estimated_delta", "actual": "actual_delta"}
        if len(classes) <= MAX_SCALAR_CLASSES:
            values |= {f"{name}/class_{row['name']}": row.get(key) for row in classes for key, name in names.items()}
        self.log(values, report.update)
        folders = set()
        for logger in self.loggers:
            with contained(f"Writing the details for {type(logger).__name__}"):
                if (folder := local_folder(logger)) and folder not in folders:
                    folders.add(folder)
                    append_details(folder / f"{self.prefix}_details.csv", rows)

    def log(self, values: dict[str, Any], step: int, to_loggers: bool = True, axis: str = "update") -> None:
        """Log to each logger, whatever becomes of the others. `axis` is what the step counts."""
        metrics = {f"{self.prefix}/{name}": float(value) for name, value in values.items() if value is not None}
        headline = {name: value for name, value in metrics.items() if name.count("/") == 1}
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in headline.items()})
        for logger in self.loggers if to_loggers else []:
            with contained(f"Logging to {type(logger).__name__}"):
                self._send(logger, metrics, step, f"{self.prefix}/{axis}")

    def _send(self, logger: Any, metrics: dict[str, float], step: int, axis: str) -> None:
        if is_a(logger, "MLFlowLogger", "NeptuneLogger"):  # names are paths there, so none may be another's folder
            metrics = {name.replace("/class_", "_by_class/class_"): value for name, value in metrics.items()}
        if is_a(logger, "WandbLogger"):  # a step would be logged as trainer/global_step, and set that back
            for name in metrics.keys() - {axis}:
                logger.experiment.define_metric(wandb_name(logger, name), step_metric=wandb_name(logger, axis))
            logger.log_metrics(metrics | {axis: step})
        else:
            logger.log_metrics(metrics, step)
        logger.save()
        if is_a(logger, "TensorBoardLogger"):
            logger.experiment.flush()


def _interval(name: str, change: Change | None) -> dict[str, float]:
    return {f"{name}_{field}": getattr(change, field) for field in ("delta", "low", "high")} if change else {}
