"""Adopt or reject an update by how much accuracy it loses."""

from dataclasses import dataclass, field

import numpy as np

from lightning_pastacc.core.data.slices import Slices
from lightning_pastacc.core.results import Verdict
from lightning_pastacc.core.sampling.totals import Totals


@dataclass(frozen=True, eq=False)
class Decision:
    verdict: Verdict | None
    why: str = ""
    open_slices: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # not yet shown to be within their limit


@dataclass(frozen=True)
class Gate:
    """Limits on lost accuracy, as fractions: 0.01 is one point.

    A model is adopted only if it is within them against its own start, and against the model last adopted.

    Args:
        max_drop: The limit for this update, on the whole past.
        max_class_drop: The limit for this update, on each class.
        max_total_drop: The limit for each data set, over all the updates since it joined the past.
        confidence: A verdict from an estimate is wrong with probability at most 1 - `confidence`.
        rollback: Give a rejected model back the weights that the update started from.

    Example:
        >>> Gate(max_drop=0.01, max_class_drop=0.05, rollback=True).confidence
        0.95
    """

    max_drop: float
    max_class_drop: float | None = None
    max_total_drop: float | None = None
    confidence: float = 0.95
    rollback: bool = False

    def __post_init__(self) -> None:
        for name in ("max_drop", "max_class_drop", "max_total_drop"):
            limit = getattr(self, name)
            if (limit is None and name == "max_drop") or (limit is not None and not 0 <= limit <= 1):
                raise ValueError(f"{name} is a fraction from 0 to 1, not {limit}: 0.01 allows a loss of one point.")
        if not 0.5 <= self.confidence < 1:
            raise ValueError(f"confidence must be at least 0.5 and below 1, not {self.confidence}. Try 0.95.")

    def judge(self, update: Totals, since_joining: Totals | None, look: int, comparisons: int = 1) -> Decision:
        """Decide on one of an update's `comparisons`. Without `since_joining`, `max_total_drop` does not apply.

        The gate looks at ever larger draws. Look j = 1, 2, ... spends 1 / (j (j + 1)) of the error rate; these shares
        sum to one. To adopt wrongly, the bound of one slice that is truly over its limit must fail, so adopting needs
        no share for each slice. To reject wrongly any one bound may fail, so rejecting divides the look's share among
        the slices and the comparisons.
        """
        slices = update.slices
        allowed = np.full(len(slices), np.inf)
        allowed[0] = self.max_drop
        if self.max_class_drop is not None:
            allowed[slices.of_classes] = self.max_class_drop
        if self.max_total_drop is not None and since_joining:
            allowed[slices.of_datasets] = self.max_total_drop
        allowed[update.size == 0] = np.inf

        def bounds(tail: float) -> np.ndarray:
            counts = update.bounds(tail)
            if since_joining:
                counts[:, slices.of_datasets] = since_joining.bounds(tail)[:, slices.of_datasets]
            return counts / update.size.clip(1) + 1e-12  # a loss exactly at the limit passes

        tail = (1 - self.confidence) / (look * (look + 1))
        low = bounds(tail)[0]
        high = bounds(tail / (np.isfinite(allowed).sum() * comparisons))[1]
        worst = int((high + allowed).argmin())
        if high[worst] < -allowed[worst]:
            lost = f"lost at least {-100 * high[worst]:.2f} points; the limit is {100 * allowed[worst]:.2f}"
            return Decision("reject", f"{_names(slices)[worst]} {lost}.")
        open_slices = np.flatnonzero(low < -allowed)
        return Decision("undecided" if len(open_slices) else "adopt", "", open_slices)


def _names(slices: Slices) -> list[str]:
    classes = [f"Class {label}" for label in range(slices.classes)]
    datasets = [f"Since it joined, data set {name!r}" for name in slices.datasets.sizes]
    return ["The past", *classes, *datasets]
