"""GradSum: for each class, the gradient of its samples' summed margins. Its product with ΔW is EF."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.methods.sketch import Sketch
from lightning_pastacc.core.sampling.guide import Guide


@dataclass(frozen=True, eq=False)
class Gradients:
    """One row for each class of `labels`.

    A row holds the parameters end to end. With a sketch, those that it has a scale for share the row's remainder.
    """

    recipe: str  # of the method that took it
    bandwidth: float | None  # of the kernel that weighted the samples; the paper's method has none
    datasets: dict[str, int]  # how many samples of each it stands for
    parameters: dict[str, int]  # their sizes
    labels: np.ndarray
    mass: np.ndarray  # each class's summed multipliers
    rows: Tensor
    sketch: Sketch | None = None

    def serves(self, recipe: str, guide: Guide, parameters: Collection[str]) -> bool:
        """Whether it is what a method needs for these classes and parameters, but for data sets added since."""
        return self.covers(recipe, guide, parameters) and np.array_equal(np.flatnonzero(guide.class_sizes), self.labels)

    def covers(self, recipe: str, guide: Guide, parameters: Collection[str]) -> bool:
        return (
            self.recipe == recipe
            and self.datasets.items() <= guide.sizes.items()
            and set(parameters) <= self.parameters.keys()
        )

    def new_row(self, device: torch.device | None = None) -> Tensor:
        return torch.zeros(self.rows.shape[1], dtype=torch.promote_types(self.rows.dtype, torch.float32), device=device)

    def fold(
        self, tensors: Mapping[str, Tensor | None], row: Tensor, factor: float = 1.0, delta: bool = False
    ) -> Tensor:
        """Add factor × tensors to a row: a gradient, or ΔW if `delta`."""
        shared = self.sketch.scales if self.sketch else {}
        own = sum(size for name, size in self.parameters.items() if name not in shared)
        starts = {False: 0, True: 0}
        for name, size in self.parameters.items():
            start = starts[name in shared]
            starts[name in shared] += size
            if (tensor := tensors[name]) is None:
                continue
            flat = tensor.to_dense().reshape(-1).to(row.device)  # a model may lie on several devices
            if self.sketch and name in shared:
                self.sketch.add(name, flat, row[own:], start, factor, delta)
            else:
                row[start : start + size].add_(flat, alpha=factor)
        return row

    def ef(self, deltas: Mapping[str, Tensor], classes: int) -> np.ndarray:
        """GradSum · ΔW for each of `classes`; zero for one with no sample."""
        vector = self.fold(deltas, self.new_row(), delta=True).to(self.rows.dtype)
        with torch.autocast("cpu", enabled=False):
            return self.by_class((self.rows @ vector).double().numpy(), classes)

    def by_class(self, values: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(self.labels, values, classes)

    def copy(self) -> Gradients:
        return replace(self, mass=self.mass.copy(), rows=self.rows.clone())


class Accumulator:
    """Fills `Gradients` class after class, with one row at a time on the model's device."""

    def __init__(self, into: Gradients, device: torch.device) -> None:
        self.into = into
        self.device = device
        self.label: int | None = None

    @cached_property
    def row(self) -> Tensor:
        return self.into.new_row(self.device)

    def add(self, label: int, gradient: Mapping[str, Tensor | None], factor: float) -> None:
        if label != self.label:
            self.flush()
        self.into.fold(gradient, self.row, factor)
        self.label = label

    def flush(self) -> None:
        if self.label is not None:
            self.into.rows[self.into.labels.searchsorted(self.label)] += self.row.to(self.into.rows.dtype).cpu()
            self.row.zero_()
