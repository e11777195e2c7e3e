"""The engine's `Ranks` on torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pastacc.core.models.ranks import Ranks

T = TypeVar("T")


class OtherRankFailed(RuntimeError):
    pass


class ProcessGroup(Ranks):
    """`lockstep` is for sharded models: a rank that stops early would leave the others inside a forward pass."""

    def __init__(self, device: torch.device, lockstep: bool) -> None:
        self.rank = dist.get_rank()
        self.world = dist.get_world_size()
        self.device = device
        self.lockstep = lockstep

    def sum(self, tensor: Tensor) -> None:
        for piece in tensor.view(-1).split(2**24):  # a large GradSum need not fit on the device
            moved = piece.to(self.device)
            dist.all_reduce(moved)
            piece.copy_(moved)

    def broadcast(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0, device=self.device)
        return value if self.rank == 0 else box[0]

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world
        dist.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except OtherRankFailed:
            raise
        except Exception as error:
            self.gather(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
            raise
        self._agree()

    def in_step(self, batches: Iterator[T]) -> Iterator[T]:
        for batch in batches:
            if self.lockstep:
                self._agree()
            yield batch

    def _agree(self) -> None:
        if failures := [message for message in self.gather("") if message]:
            raise OtherRankFailed(failures[0])
