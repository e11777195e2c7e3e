"""What an update did to the past: the immutable values that users read."""

import json
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

type Verdict = Literal["adopt", "reject", "undecided"]


@dataclass(frozen=True)
class Change:
    """A change of accuracy on some samples. All figures are fractions: -0.01 is one point lost.

    Attributes:
        delta: The change.
        low: The lower end of its 95% interval. It equals `delta` when the change is exact.
        high: The upper end.
        broken: The share of the samples that went from right to wrong, or `None` if the method cannot tell.
        fixed: The share that went from wrong to right, or `None`.
        per_class: The change in each class that has a sample, by label.
        per_dataset: The change in each data set, by name.
        size: How many samples it is about.
        before: The accuracy that the change starts from, or `None` if that is not known.

    Example:
        >>> print(Change(delta=-0.012, low=-0.017, high=-0.008))
        -1.20 [-1.70, -0.80]
    """

    delta: float
    low: float
    high: float
    broken: float | None = None
    fixed: float | None = None
    per_class: dict[int, Change] = field(default_factory=dict, repr=False)
    per_dataset: dict[str, Change] = field(default_factory=dict, repr=False)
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

    def to_dict(self) -> dict[str, Any]:
        per_class = {label: part.to_dict() for label, part in self.per_class.items()}
        per_dataset = {name: part.to_dict() for name, part in self.per_dataset.items()}
        return {**vars(self), "per_class": per_class, "per_dataset": per_dataset}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Change:
        per_class = {int(label): cls.from_dict(part) for label, part in fields["per_class"].items()}
        per_dataset = {name: cls.from_dict(part) for name, part in fields["per_dataset"].items()}
        return cls(**{**fields, "per_class": per_class, "per_dataset": per_dataset})

    def __str__(self) -> str:
        interval = "" if self.exact else f" [{_points(self.low)}, {_points(self.high)}]"
        return _points(self.delta) + interval


@dataclass(frozen=True)
class Report:
    """What one update did to the past, and the verdict on it. It prints as a short table.

    Attributes:
        update: Its number: 1, 2, ...
        estimated: The estimate of its change, or `None`.
        actual: Its exact change, once a full pass has measured it.
        ef: For each class, the first-order effect of the change of weights. Empty if `reason` says why.
        verdict: "adopt", "reject", "undecided", or `None` without a gate.
        final: Whether the verdict rests on the exact result.
        samples: The forward passes spent on the estimate.
        timings: Seconds spent on "prepare" (before training), "estimate" and "verify".
        method: The method's name.
        ef_kind: "paper" for a sum of margin changes, or "boundary" for a change of smoothed accuracy.
        reason: Why the update was not adopted, and what is missing from the report.
        rolled_back: Whether the earlier weights were put back, and a replay showed the model to behave as before.
        cumulative: The exact change since the full pass before, when several updates lie between.
        cumulative_updates: Their numbers.
        broken_ids: For each data set, indices of samples that broke. At most 1,000 in all.
        joined: For each data set that had a vote, its accuracy when it joined the past.
        to_runner_up: The share of broken samples that went to the class that had come second.
        weights_before: A fingerprint of the weights that the change counts from.
        weights_after: One of the new weights.
        since_adopted: The change from the model last adopted, if the update began from another.
        changed_samples: How many samples were edited or appended since the earlier model's full pass.
        left_out: How many samples had no vote, since the earlier model has no result or no class for them.
        ef_scope: "all" if EF covers every parameter that moved, or "last layer". Empty without EF.

    Example:
        >>> Report(1, estimated=Change(-0.012, -0.017, -0.008), verdict="reject").summary
        'estimated -1.20 [-1.70, -0.80] points, reject'
    """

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
    since_adopted: Change | None = None
    changed_samples: int = 0
    left_out: int = 0
    ef_scope: str = ""

    @property
    def change(self) -> Change | None:
        """The best answer there is: the actual change, else the estimate."""
        return self.actual or self.estimated

    @property
    def summary(self) -> str:
        known = (name for name in _CHANGES if getattr(self, name))
        changes = [f"{name.replace('_', ' ')} {getattr(self, name)} points" for name in known]
        return ", ".join(filter(None, [*changes, self.verdict, "rolled back" * self.rolled_back])) or self.reason

    def to_dict(self) -> dict[str, Any]:
        return {name: v.to_dict() if isinstance(v, Change) else deepcopy(v) for name, v in vars(self).items()}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Report:
        changes = {name: Change.from_dict(fields[name]) for name in _CHANGES if fields.get(name)}
        ef = {int(label): value for label, value in fields["ef"].items()}
        return cls(**{**fields, **changes, "ef": ef, "cumulative_updates": tuple(fields["cumulative_updates"])})

    def noting(self, *sentences: str) -> Report:
        """The report with more sentences in its `reason`, unless it has them."""
        new = [sentence for sentence in sentences if sentence not in self.reason]
        return replace(self, reason=" ".join([self.reason, *new]).strip())

    def __str__(self) -> str:
        title = f"Update {self.update} ({self.method})"
        if self.verdict:
            basis = "" if self.verdict == "undecided" else ", exact" if self.final else ", from the estimate"
            title += f": {self.verdict}{basis}{', rolled back' if self.rolled_back else ''}"
        lines = [title, *self._table()]
        if self.cumulative:
            lines.append(f"Exact change since the last full pass: {self.cumulative} points")
        if self.since_adopted:
            lines.append(f"Change from the model last adopted: {self.since_adopted} points")
        if self.ef_scope == "last layer":
            lines.append("EF covers the last layer only")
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


_CHANGES = ("estimated", "actual", "cumulative", "since_adopted")


def _points(fraction: float) -> str:
    return f"{round(100 * fraction, 2) + 0.0:+.2f}"  # adding zero turns -0.0 into 0.0


def _rows(change: Change | None) -> dict[str, Change]:
    if change is None:
        return {}
    classes = {f"class {label}": part for label, part in change.per_class.items()}
    return {"all": change, **classes, **{f"data {name}": part for name, part in change.per_dataset.items()}}
