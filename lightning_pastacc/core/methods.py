"""The three ways to estimate, as small settings objects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lightning_pastacc.core.margins import lead, rivals_of

MAX_BYTES = 10**9


class Method:
    """A method that has no `budget` uses the weights only. One that has no `draws` takes GradSum on all the past."""

    budget: int | None = None
    draws: int | None = None
    window: int | None = None
    max_bytes: int  # above this, GradSum is kept as a sketch
    name: ClassVar[str]
    ef_kind: ClassVar[str] = "boundary"

    def __post_init__(self) -> None:
        least = {"budget": 20, "draws": 1, "window": 2, "max_bytes": 1}
        for field, value in vars(self).items():
            if field in least and not (isinstance(value, int) and value >= least[field]):
                raise ValueError(f"{field} must be a whole number of at least {least[field]}, not {value!r}.")

    @property
    def recipe(self) -> str:
        """A stored GradSum serves only the method that has the same recipe."""
        return f"{self.ef_kind} {self.max_bytes}"

    def score(self, logits: Tensor, labels: Tensor) -> Tensor:
        """What GradSum differentiates, for each sample."""
        return lead(logits, labels, rivals_of(logits, labels))


@dataclass(frozen=True)
class Probe(Method):
    """Run the new model on `budget` past samples, chosen where flips are likely. Unbiased, and needs no history.

    GradSum, which steers the choice, is taken on `draws` samples near the boundary.
    """

    budget: int = 2000
    draws: int = 2000
    max_bytes: int = MAX_BYTES
    name: ClassVar[str] = "probe"


@dataclass(frozen=True)
class Boundary(Method):
    """Weights only: GradSum on `draws` samples near the boundary, calibrated on the last `window` updates."""

    draws: int = 10_000
    window: int = 100
    max_bytes: int = MAX_BYTES
    name: ClassVar[str] = "boundary"


@dataclass(frozen=True)
class GradSum(Method):
    """Weights only, as in Sato's paper: GradSum over all the past, and a regression on the last `window` updates.

    `loss(logits, targets)` returns one value a sample. The default is cross-entropy.
    """

    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    window: int = 100
    max_bytes: int = MAX_BYTES
    name: ClassVar[str] = "gradsum"
    ef_kind: ClassVar[str] = "paper"

    @property
    def recipe(self) -> str:
        """A loss is known by its values, since its name may stay the same when its settings change."""
        logits = torch.tensor([[0.3, -1.2], [-2.1, 0.4], [0.9, 0.7]], dtype=torch.float32)
        try:
            values = [f"{value:.4g}" for value in self.score(logits, torch.tensor([0, 0, 1])).tolist()]
        except (RuntimeError, IndexError):  # a loss with one weight for each class, or on another device
            values = [getattr(self.loss, "__qualname__", type(self.loss).__name__)]
        return " ".join([super().recipe, *values])

    def score(self, logits: Tensor, labels: Tensor) -> Tensor:
        """L(y, rival) - L(y, label) is both -PL and NL of the paper. For cross-entropy it is the margin."""
        if self.loss is None:
            return super().score(logits, labels)
        scores = self.loss(logits, rivals_of(logits, labels)) - self.loss(logits, labels)
        if scores.shape != labels.shape:
            raise ValueError("GradSum's loss must return one value a sample. Give it reduction='none'.")
        return scores


def method_of(given: str | Method) -> Method:
    if isinstance(given, Method):
        return given
    by_name = {method.name: method for method in (Probe, Boundary, GradSum)}
    if given not in by_name:
        raise ValueError(f"method must be one of {list(by_name)}, or an instance such as Probe(), not {given!r}.")
    return by_name[given]()
