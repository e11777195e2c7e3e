"""What an update did to the past: the immutable values that users read."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Verdict = Literal["adopt", "reject", "undecided"]


@dataclass(frozen=True)
class Change:
    """A change of accuracy on `size` samples, as fractions: -0.01 is one point lost.

    `low` and `high` bound a 95% interval, and equal `delta` when it is exact. `broken` and `fixed` are the shares
    that went from right to wrong and back, and `before` is the accuracy that the change starts from. Each of these
    three is `None` where the method cannot tell.
    """

    delta: float
    low: float
    high: float
    broken: float | None = None
    fixed: float | None = None
    per_class: dict[int, "Change"] = field(default_factory=dict, repr=False)
    per_dataset: dict[str, "Change"] = field(default_factory=dict, repr=False)
    size: int = 0
    before: float | None = None

    @property
    def exact(self) -> bool:
        return self.low == self.high

    @property
    def after(self) -> float | None:
        return None if self.before is None else self.before + self.delta

    def covers(self, delta: float) -> bool:
        return self.low - 1e-12 <= delta <= self.high + 1e-12

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Change":
        per_class = {int(label): cls.from_dict(part) for label, part in fields["per_class"].items()}
        per_dataset = {name: cls.from_dict(part) for name, part in fields["per_dataset"].items()}
        return cls(**{**fields, "per_class": per_class, "per_dataset": per_dataset})

    def __str__(self) -> str:
        interval = "" if self.exact else f" [{_points(self.low)}, {_points(self.high)}]"
        return _points(self.delta) + interval


@dataclass(frozen=True)
class Report:
    """One update. docs/api.md describes each field."""

    update: int
    estimated: Change | None = None
    actual: Change | None = None
    ef: dict[int, float] = field(default_factory=dict, repr=False)
    verdict: Verdict | None = None
    final: bool = False
    samples: int = 0
    timings: dict[str, float] = field(default_factory=dict)
    method: str = ""
    ef_kind: str = ""
    reason: str = ""
    rolled_back: bool = False
    cumulative: Change | None = None
    cumulative_updates: tuple[int, ...] = ()
    broken_ids: dict[str, list[int]] = field(default_factory=dict, repr=False)
    joined: dict[str, float] = field(default_factory=dict, repr=False)
    to_runner_up: float | None = field(default=None, repr=False)
    weights_before: str = field(default="", repr=False)
    weights_after: str = field(default="", repr=False)

    @property
    def change(self) -> Change | None:
        """The best answer there is: the actual change, else the estimate."""
        return self.actual or self.estimated

    @property
    def summary(self) -> str:
        changes = [f"{name} {getattr(self, name)} points" for name in _CHANGES if getattr(self, name)]
        return ", ".join(filter(None, [*changes, self.verdict, "rolled back" * self.rolled_back])) or self.reason

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Report":
        changes = {name: Change.from_dict(fields[name]) for name in _CHANGES if fields[name]}
        ef = {int(label): value for label, value in fields["ef"].items()}
        return cls(**{**fields, **changes, "ef": ef, "cumulative_updates": tuple(fields["cumulative_updates"])})

    def __str__(self) -> str:
        title = f"Update {self.update} ({self.method})"
        if self.verdict:
            basis = "" if self.verdict == "undecided" else ", exact" if self.final else ", from the estimate"
            title += f": {self.verdict}{basis}{', rolled back' if self.rolled_back else ''}"
        lines = [title, *self._table()]
        if self.cumulative:
            lines.append(f"Exact change since the last full pass: {self.cumulative} points")
        spent = [f"{name} {seconds:.3f} s" for name, seconds in self.timings.items()]
        lines.append(", ".join([f"{self.samples:,} forward passes for the estimate", *spent]))
        return "\n".join([*lines, self.reason] if self.reason else lines)

    def _table(self, worst: int = 3) -> list[str]:
        """Points of accuracy: overall, then the classes and data sets that lost most."""
        if self.change is None:
            return []
        cells = [_rows(change) for change in (self.change, self.estimated, self.actual)]
        names = ["all"]
        for kind, parts in (("class", self.change.per_class), ("data", self.change.per_dataset)):
            ranked = sorted(parts.items(), key=lambda part: part[1].delta)
            names += [f"{kind} {key}" for key, _ in ranked[:worst] if len(parts) > 1]
        table = [("points", "samples", "before", "estimated [95%]", "actual")]
        for name in names:
            best = cells[0][name]
            before = "-" if best.before is None else f"{best.before:.2%}"
            table.append((name, f"{best.size:,}", before, str(cells[1].get(name, "-")), str(cells[2].get(name, "-"))))
        first, *widths = (max(map(len, column)) for column in zip(*table))
        return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table]


_CHANGES = ("estimated", "actual", "cumulative")


def _points(fraction: float) -> str:
    return f"{round(100 * fraction, 2) + 0.0:+.2f}"  # adding zero turns -0.0 into 0.0


def _rows(change: Change | None) -> dict[str, Change]:
    if change is None:
        return {}
    classes = {f"class {label}": part for label, part in change.per_class.items()}
    return {"all": change, **classes, **{f"data {name}": part for name, part in change.per_dataset.items()}}
