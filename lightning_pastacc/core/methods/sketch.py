"""A count sketch: GradSum in fewer columns than the model has parameters."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

SMALL = 4096


@dataclass(frozen=True, eq=False)
class Sketch:
    """Each parameter goes to one fixed column: a gradient divided by the parameter's scale, ΔW multiplied by it.

    The scales have random signs, so the cross terms in a column cancel on average and GradSum · ΔW is unbiased. Its
    variance is Σ(g/s)² × Σ(Δs)² / columns, which is least where s² = |g| / |Δ|. Gradients differ by orders of
    magnitude within a trained network and changes far less, so s is the root of the gradient's size on a few
    samples. Small tensors, such as biases and normalisation layers, change much: they have no scale, and get their
    own columns.
    """

    scales: dict[str, Tensor]

    @classmethod
    def of(cls, squares: Mapping[str, Tensor], width: int) -> Sketch:
        """Choose the scales from each parameter's summed squared gradient on a few classes."""
        room = width // 4
        generator = torch.Generator().manual_seed(0)
        scales = {}
        for name, square in sorted(squares.items(), key=lambda item: item[1].numel()):
            if square.numel() <= min(SMALL, room):
                room -= square.numel()
            else:
                square = square.flatten().nan_to_num(0, 0, 0)
                size = (square + 0.02 * square.mean() + 1e-20) ** 0.25  # what those samples missed need not stay zero
                signs = torch.randint(2, size.shape, generator=generator, dtype=torch.int8) * 2 - 1
                scales[name] = (size * signs).bfloat16()
        return cls(scales)

    def add(self, name: str, flat: Tensor, columns: Tensor, start: int, factor: float, delta: bool) -> None:
        """Wrap a tensor round `columns`, from the column `start` on. `delta` says that it is part of ΔW."""
        scale = self.scales[name].to(flat.device)
        column = start % len(columns)
        flat = flat.to(columns.dtype) * scale if delta else flat.to(columns.dtype) / scale
        for piece in (flat[: len(columns) - column], *flat[len(columns) - column :].split(len(columns))):
            columns[column : column + len(piece)].add_(piece, alpha=factor)
            column = 0
