"""Adopt or reject an update by how much accuracy it loses."""

from dataclasses import dataclass

import numpy as np

from lightning_pastacc.core.results import Verdict
from lightning_pastacc.core.tally import Tally


@dataclass(frozen=True)
class Gate:
    """Limits on lost accuracy, as fractions: 0.01 is one point.

    `max_drop` is for this update on the whole past, and `max_class_drop` on each class. `max_total_drop` is for each
    data set, over all the updates since it joined the past. A verdict from an estimate is wrong with probability at
    most 1 - `confidence`. With `rollback`, a rejected model gets back the weights that the update started from.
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

    def judge(
        self, update: Tally, since_baseline: Tally, joined: np.ndarray, owed: np.ndarray, look: int
    ) -> tuple[Verdict, str, np.ndarray]:
        """(verdict, why, the groups that are still undecided), given each data set's accuracy when it `joined`,
        and the loss that the update's start already `owed`.

        Look j = 1, 2, ... spends 1 / (j (j + 1)) of the error rate; these shares sum to one. To adopt wrongly, the
        bound of one group that is truly over its limit must fail, so adopting needs no share for each group. To
        reject wrongly any one bound may fail, so rejecting divides the look's share among the groups.
        """
        groups = update.groups
        allowed = np.full(len(update.size), np.inf)
        allowed[0] = self.max_drop
        for part, limit in ((groups.of_classes, self.max_class_drop), (groups.of_datasets, self.max_total_drop)):
            allowed[part] = np.inf if limit is None else limit
        allowed[update.size == 0] = np.inf

        def bounds(tail: float) -> np.ndarray:
            assert since_baseline.before is not None
            counts, total = update.bounds(tail), since_baseline.before + since_baseline.bounds(tail)
            counts[:, groups.of_datasets] = total[:, groups.of_datasets] - joined * update.size[groups.of_datasets]
            counts[:, : len(owed)] -= owed.clip(0) * update.size[: len(owed)]
            return counts / update.size.clip(1) + 1e-12  # a loss exactly at the limit passes

        tail = (1 - self.confidence) / (look * (look + 1))
        high = bounds(tail / np.isfinite(allowed).sum())[1]
        undecided = np.flatnonzero(bounds(tail)[0] < -allowed)
        worst = int((high + allowed).argmin())
        if high[worst] >= -allowed[worst]:
            return "undecided" if len(undecided) else "adopt", "", undecided
        names = ["The past", *(f"Class {k}" for k in range(groups.classes))]
        names += [f"Since it joined, data set {name!r}" for name in groups.sizes]
        lost = f"lost at least {-100 * high[worst]:.2f} points; the limit is {100 * allowed[worst]:.2f}"
        since = " That counts from the weights last adopted." if worst < len(owed) and owed[worst] > 0 else ""
        return "reject", f"{names[worst]} {lost}.{since}", undecided
