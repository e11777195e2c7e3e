"""The long table: estimated beside actual for the whole past, each class and each data set."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_pastacc.core.files import as_cell
from lightning_pastacc.core.results import Change, Report

COLUMNS = ("update", "kind", "name", "samples", "ef", "estimated", "low", "high", "actual", "accuracy_before")


def detail_rows(report: Report) -> Iterator[dict[str, Any]]:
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


def local_folder(logger: Any) -> Path | None:
    """The folder of a logger's run, if it has a local one. All runs share a `save_dir`, so it is one below that."""
    root = logger.log_dir or logger.save_dir
    if not root or "://" in str(root):
        return None
    below = [] if logger.log_dir else [str(part) for part in (logger.name, logger.version) if part is not None]
    return Path(root, *below)


def append_details(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS)
        if not file.tell():
            writer.writeheader()
        writer.writerows(rows)
