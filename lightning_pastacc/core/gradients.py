"""GradSum: for each class, the gradient of its samples' summed scores. Its product with ΔW is EF."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.sketch import Sketch


@dataclass(frozen=True, eq=False)
class Gradients:
    """One row for each of `labels`, over the parameters `sizes`. `mass` is each class's summed sample weight.

    A row holds the parameters end to end. With a sketch, those that it has a scale for share the row's remainder.
    """

    sizes: dict[str, int]
    labels: np.ndarray
    mass: np.ndarray
    rows: Tensor
    sketch: Sketch | None = None

    @classmethod
    def zeros(
        cls, tensors: Mapping[str, Tensor], labels: np.ndarray, max_bytes: int, pilot: Callable[[], dict[str, Tensor]]
    ) -> "Gradients":
        """`pilot` is called only if dense rows would pass `max_bytes`."""
        sizes = {name: tensor.numel() for name, tensor in tensors.items()}
        dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors.values()) else torch.float32
        width, sketch = sum(sizes.values()), None
        if width * dtype.itemsize * len(labels) > max_bytes:
            dtype = torch.bfloat16  # twice the columns gain far more than the rounding loses
            width = max(1, max_bytes // dtype.itemsize // len(labels))
            sketch = Sketch.of(pilot(), width)
        return cls(sizes, labels, np.zeros(len(labels)), torch.zeros(len(labels), width, dtype=dtype), sketch)

    def new_row(self, device: torch.device | None = None) -> Tensor:
        return torch.zeros(self.rows.shape[1], dtype=torch.promote_types(self.rows.dtype, torch.float32), device=device)

    def fold(
        self, tensors: Mapping[str, Tensor | None], row: Tensor, factor: float = 1.0, step: bool = False
    ) -> Tensor:
        """Add factor × tensors to a row: a gradient, or ΔW if `step`."""
        shared = self.sketch.scales if self.sketch else {}
        own = sum(size for name, size in self.sizes.items() if name not in shared)
        starts = {False: 0, True: 0}
        for name, size in self.sizes.items():
            start = starts[name in shared]
            starts[name in shared] += size
            if (tensor := tensors[name]) is None:
                continue
            if self.sketch and name in shared:
                self.sketch.add(name, tensor.to_dense().reshape(-1), row[own:], start, factor, step)
            else:
                row[start : start + size].add_(tensor.to_dense().reshape(-1), alpha=factor)
        return row

    def ef(self, steps: Mapping[str, Tensor], classes: int) -> np.ndarray:
        """GradSum · ΔW for each of `classes`; zero for one with no sample."""
        vector = self.fold(steps, self.new_row(), step=True).to(self.rows.dtype)
        with torch.autocast("cpu", enabled=False):
            return self.by_class((self.rows @ vector).double().numpy(), classes)

    def by_class(self, values: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(self.labels, values, classes)

    def covers(self, names: Sequence[str], labels: np.ndarray) -> bool:
        return set(names) <= self.sizes.keys() and np.array_equal(labels, self.labels)

    def copy(self) -> "Gradients":
        return replace(self, mass=self.mass.copy(), rows=self.rows.clone())


class Accumulator:
    """Fills `Gradients` class after class, with one row at a time on the model's device."""

    def __init__(self, into: Gradients, device: torch.device) -> None:
        self.into, self.row = into, into.new_row(device)
        self.label: int | None = None

    def add(self, label: int, gradient: Mapping[str, Tensor | None], factor: float) -> None:
        if label != self.label:
            self.flush()
        self.label = label
        self.into.fold(gradient, self.row, factor)

    def flush(self) -> None:
        if self.label is not None:
            self.into.rows[self.into.labels.searchsorted(self.label)] += self.row.cpu()
            self.row.zero_()
