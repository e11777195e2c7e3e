"""What one run of `pastacc` leaves in `run.json`. A dirpath reads as a run with nothing but reports."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

import pandas as pd

from lightning_pastacc.core.files import write_atomically
from lightning_pastacc.core.history.store import Store, StoreError
from lightning_pastacc.core.results import Report

FORMAT = 2  # the reports of format 1 lack since_adopted, changed_samples and left_out


@dataclass(frozen=True)
class Run:
    title: str
    histories: dict[str, list[Report]]  # by method, the chosen one first
    class_names: tuple[str, ...] = ()
    new_data: dict[int, list[float]] = field(default_factory=dict)  # by update: accuracy before and after
    test_seconds: dict[int, float] = field(default_factory=dict)  # by update: what trainer.test took
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # by method and rival
    paper: dict[str, Any] = field(default_factory=dict)  # gradsum's regression, and its in-sample scores

    @property
    def method(self) -> str:
        return next(iter(self.histories))

    @property
    def reports(self) -> list[Report]:
        return self.histories[self.method]

    @property
    def flipped(self) -> float:
        """The share of the past that an update broke or fixed, on average."""
        changes = [report.change for report in self.reports if report.change]
        shares = [c.broken + c.fixed for c in changes if c.broken is not None and c.fixed is not None]
        return mean(shares) if shares else math.nan

    @property
    def to_runner_up(self) -> float:
        """The share of broken samples that went to the class that had come second."""
        broken = [(r.to_runner_up or 0, (r.actual.broken or 0) * r.actual.size) for r in self.reports if r.actual]
        total = sum(count for _, count in broken)
        return sum(share * count for share, count in broken) / total if total else math.nan

    @property
    def accuracy(self) -> float:
        """On the past, of the weights that the last update left deployed."""
        last = self.reports[-1]
        change = last.cumulative or last.change
        known = None if change is None else change.before if last.rolled_back else change.after
        return math.nan if known is None else known

    def metric(self, name: str) -> float:
        return self.accuracy if name == "accuracy" else self.scores[self.method].get(name, math.nan)

    def class_name(self, label: int) -> str:
        return self.class_names[label] if label < len(self.class_names) else str(label)

    def score_table(self) -> pd.DataFrame:
        columns = {
            "r2": ("R² per class", "{:.3f}", 1),
            "rmse": ("RMSE, points", "{:.3f}", 100),
            "coverage": ("95% interval held", "{:.1%}", 1),
            "width": ("width, points", "{:.2f}", 100),
            "seconds": ("time, ms", "{:.1f}", 1000),
        }
        rows = dict(self.scores)
        if self.test_seconds:
            rows["trainer.test"] = {"r2": 1, "rmse": 0, "seconds": self.test_seconds[max(self.test_seconds)]}
        cells = {
            method: {
                title: form.format(unit * row[key]) if key in row else "-"
                for key, (title, form, unit) in columns.items()
            }
            for method, row in rows.items()
        }
        return pd.DataFrame.from_dict(cells, orient="index")

    def __str__(self) -> str:
        size = next((r.change.size for r in reversed(self.reports) if r.change), 0)
        title = f"{self.title}: {len(self.reports)} updates, {size:,} past samples at the last"
        verdicts = pd.Series([report.verdict for report in self.reports]).value_counts()
        title += "".join(f", {count} {verdict}" for verdict, count in verdicts.items())
        return f"{title}\n{self.score_table().to_string()}"

    def save(self, folder: Path) -> None:
        histories = {name: [report.to_dict() for report in reports] for name, reports in self.histories.items()}
        write_atomically(
            folder / "run.json", json.dumps({"format": FORMAT, **vars(self), "histories": histories}).encode()
        )

    @classmethod
    def load(cls, file: Path) -> Run:
        """From a `run.json`, or a dirpath's `state.json`."""
        if file.name == "state.json":
            reports = Store(file.parent).reports()
            return cls(file.resolve().parent.name, {reports[-1].method if reports else "": reports})
        try:
            fields = json.loads(file.read_bytes())
            if (version := fields.pop("format")) > FORMAT:
                raise StoreError(f"{file} has format {version}; this release reads up to {FORMAT}. Upgrade it.")
            fields["histories"] = {name: list(map(Report.from_dict, rs)) for name, rs in fields["histories"].items()}
            for owner, name in (
                (fields, "new_data"),
                (fields, "test_seconds"),
                (fields["paper"], "r2"),
                (fields["paper"], "r2_by_update"),
            ):
                if name in owner:
                    owner[name] = {int(key): value for key, value in owner[name].items()}
            return cls(**{**fields, "class_names": tuple(fields["class_names"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StoreError(f"{file} is damaged, or was not written by pastacc. Restore it, or run again.") from error


def find_runs(folder: Path) -> dict[str, Run]:
    """Those in a dirpath, a run's folder or a sweep's, by their path below `folder`."""
    files = sorted(folder.rglob("run.json"), key=lambda file: (len(file.parent.name.split("_")[0]), file))
    files = files or sorted(folder.rglob("state.json"))
    runs = {str(file.parent.relative_to(folder)): Run.load(file) for file in files}
    return {name: run for name, run in runs.items() if run.reports}
