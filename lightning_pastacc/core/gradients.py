"""GradSum: for each class, the gradient of its samples' summed scores. Its product with ΔW is EF."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Gradients:
    """One row for each of `labels`, over the parameters `sizes`. `mass` is each class's summed sample weight.

    A row narrower than the parameters is a count sketch: each parameter is added, with a fixed random sign, to one
    fixed column. Sketching ΔW alike leaves the product unbiased, since the cross terms have random signs. Its
    standard error is about ‖GradSum‖ ‖ΔW‖ / √width.
    """

    sizes: dict[str, int]
    labels: np.ndarray
    mass: np.ndarray
    rows: Tensor

    @classmethod
    def zeros(cls, tensors: Mapping[str, Tensor], labels: np.ndarray, max_bytes: int) -> "Gradients":
        sizes = {name: tensor.numel() for name, tensor in tensors.items()}
        dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors.values()) else torch.float32
        fits = max(1, max_bytes // dtype.itemsize // len(labels))
        width = sum(sizes.values())
        if width > fits:
            width = (fits - 1) | 1  # odd, so that a layer's rows do not all fall on the same columns
        return cls(sizes, labels, np.zeros(len(labels)), torch.zeros(len(labels), width, dtype=dtype))

    @property
    def sketched(self) -> bool:
        return self.rows.shape[1] < sum(self.sizes.values())

    def fold(self, tensors: Mapping[str, Tensor | None], into: Tensor, factor: float = 1.0) -> Tensor:
        """Add factor × tensors to a row."""
        width, start = len(into), 0
        signs = _signs(sum(self.sizes.values())) if self.sketched else None
        for name, size in self.sizes.items():
            if (tensor := tensors[name]) is not None:
                flat = tensor.to_dense().reshape(-1)
                if signs is not None:
                    flat = flat * signs[start : start + size].to(flat.device)
                column = start % width
                for piece in (flat[: width - column], *flat[width - column :].split(width)):
                    into[column : column + len(piece)].add_(piece, alpha=factor)
                    column = 0
            start += size
        return into

    def ef(self, steps: Mapping[str, Tensor], classes: int) -> np.ndarray:
        """GradSum · ΔW for each of `classes`; zero for one with no sample."""
        vector = self.fold(steps, self.rows.new_zeros(self.rows.shape[1]))
        return self.by_class((self.rows @ vector).numpy(), classes)

    def by_class(self, values: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(self.labels, values, classes)

    def covers(self, names: Sequence[str], labels: np.ndarray) -> bool:
        return set(names) <= self.sizes.keys() and np.array_equal(labels, self.labels)

    def copy(self) -> "Gradients":
        return replace(self, mass=self.mass.copy(), rows=self.rows.clone())


@lru_cache(maxsize=1)
def _signs(size: int) -> Tensor:
    """Stored sketches depend on these, so they come from a raw bit stream, which NumPy keeps stable."""
    words = np.random.PCG64(0).random_raw(size // 64 + 1).astype("<u8")
    return torch.from_numpy(np.unpackbits(words.view(np.uint8))[:size].view(np.int8) * 2 - 1)


class Accumulator:
    """Fills `Gradients` class after class, with one row at a time on the model's device."""

    def __init__(self, into: Gradients, device: torch.device) -> None:
        self.into = into
        self.row = into.rows.new_zeros(into.rows.shape[1], device=device)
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
