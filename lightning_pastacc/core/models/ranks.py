"""How the engine shares work among processes. Alone, every operation is the identity."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor


class Ranks:
    rank = 0
    world = 1
    lockstep = False  # whether the model's own passes communicate, as a sharded one's do
    out_of_step = False  # whether this rank has failed inside such a pass

    @property
    def leader(self) -> bool:
        """Whether this process writes files. In a distributed script only rank 0 does, also when it works alone."""
        return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0

    def sum(self, tensor: Tensor) -> None:
        """Add up a CPU tensor across ranks, in place."""

    def broadcast[T](self, value: T) -> T:
        """Rank 0's value."""
        return value

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on one rank is raised on all, so that none waits for it."""
        yield

    @contextmanager
    def inside_model(self) -> Iterator[None]:
        """Around a pass that ranks run on different samples. In lockstep, an error there cannot be shared."""
        yield

    def in_step[T](self, batches: Iterator[T]) -> Iterator[T]:
        """Inside `together`: for a model whose forward pass communicates, agree before each batch."""
        return batches
