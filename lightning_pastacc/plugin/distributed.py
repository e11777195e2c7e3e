"""The engine's `Ranks` on torch.distributed."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pastacc.core.models.ranks import Ranks

PIECE = 2**24  # elements that are on the device at a time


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
        for piece in tensor.view(-1).split(PIECE):
            moved = piece.to(self.device)
            dist.all_reduce(moved)
            piece.copy_(moved)

    def broadcast[T](self, value: T) -> T:
        content = bytearray(pickle.dumps(value)) if self.rank == 0 else bytearray()
        size = torch.tensor([len(content)], device=self.device)
        dist.broadcast(size, src=0)
        content = content or bytearray(int(size))
        for piece in torch.frombuffer(content, dtype=torch.uint8).split(PIECE):
            moved = piece.to(self.device)
            dist.broadcast(moved, src=0)
            piece.copy_(moved)
        return value if self.rank == 0 else pickle.loads(content)

    def gather[T](self, value: T) -> list[T]:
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

    @contextmanager
    def inside_model(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.lockstep:
                raise
            self.out_of_step = True
            raise SystemExit(
                f"PastAccuracyMonitor: rank {self.rank} failed inside the sharded model with {type(error).__name__}: "
                f"{error}\nThe other ranks would wait for it for ever, so it ends. If memory ran out, give the past a "
                "DataLoader with a smaller batch size."
            ) from error

    def in_step[T](self, batches: Iterator[T]) -> Iterator[T]:
        for batch in batches:
            if self.lockstep:
                self._agree()
            yield batch

    def _agree(self) -> None:
        if failures := [message for message in self.gather("") if message]:
            raise OtherRankFailed(failures[0])
