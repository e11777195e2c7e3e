"""All that is known about one model on the past, measured before the next update."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_pastacc.core.cells import Cells
from lightning_pastacc.core.gradients import Gradients
from lightning_pastacc.core.margins import Reading
from lightning_pastacc.core.tally import Groups
from lightning_pastacc.core.weights import Weights


@dataclass(frozen=True, eq=False)
class Baseline:
    weights: Weights
    sizes: dict[str, int]
    reading: Reading
    classes: int
    probabilities: bool  # whether the model returns these in place of logits
    precision: str
    gradients: Gradients | None = None
    recipe: str = ""  # of the method that took the gradients
    bandwidth: float | None = None  # of the kernel that weighted them; the paper's method has none

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.classes, self.sizes)

    @cached_property
    def cells(self) -> Cells:
        return Cells.of(self.reading, self.groups)

    @cached_property
    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.reading.labels, minlength=self.classes)

    @cached_property
    def parts(self) -> dict[str, Reading]:
        offsets = self.groups.offsets
        return {name: self.reading[a:b] for name, a, b in zip(self.sizes, offsets, offsets[1:])}

    def accuracies(self) -> dict[str, float]:
        return {name: float(part.right.mean()) for name, part in self.parts.items()}

    def with_parts(self, parts: dict[str, Reading]) -> "Baseline":
        sizes = {name: len(part) for name, part in parts.items()}
        return replace(self, sizes=sizes, reading=Reading.join(list(parts.values())))

    def only(self, names: list[str]) -> "Baseline":
        return self if names == list(self.sizes) else self.with_parts({name: self.parts[name] for name in names})

    def without(self, name: str) -> "Baseline | None":
        """GradSum is a sum over all the data sets, so it must be taken again."""
        if name not in self.sizes:
            return self
        rest = [key for key in self.sizes if key != name]
        return replace(self.only(rest), gradients=None) if rest else None
