"""Backends for models whose parameters are split among ranks: FSDP and FSDP2."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lightning_pastacc.core.ranks import Ranks
from lightning_pastacc.plugin.backends import TrainerBackend, is_a

T = TypeVar("T")


class ShardedBackend(TrainerBackend):
    """Sharded parameters have no stand-ins, so gradients come from `.grad`, which holds the mean over ranks.

    Every rank returns that mean, and their sum is the total.
    """

    def trainable(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def gradient(self, objective: Callable[[], Tensor], names: Sequence[str]) -> dict[str, Tensor | None]:
        self.model.zero_grad()  # only at the ends of a fit, where no step is pending
        with torch.enable_grad(), self.differentiable():
            objective().backward()
        grads = self.full_grads()
        self.model.zero_grad()
        return {name: grads.get(name) for name in names}

    def full_grads(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def slope(self, objective: Callable[[], Tensor], direction: Mapping[str, Tensor]) -> Tensor:
        raise NotImplementedError("Sharded parameters have no forward-mode derivatives.")


class FSDP1Backend(ShardedBackend):
    def __init__(self, trainer: Any, module: nn.Module, ranks: Ranks) -> None:
        super().__init__(trainer, module, ranks)
        self.model, self.device = trainer.strategy.model, trainer.strategy.root_device

    def run(self, predict: Callable[[Any, Any], T], batch: Any) -> T:
        """Only a call of the root wrapper gathers its parameters, so `predict` runs inside one."""
        forward = self.module.forward

        def inside(batch: Any) -> T:
            with patch.object(self.module, "forward", forward):
                return predict(self.module, batch)

        batch = self.transfer(batch)
        with self.precision(), patch.object(self.module, "forward", inside):
            return self.model(batch)

    @contextmanager
    def tensors(self) -> Iterator[dict[str, Tensor]]:
        with self._whole(), super().tensors() as live:
            yield live

    def full_grads(self) -> dict[str, Tensor]:
        with self._whole(writeback=False, with_grads=True):
            return {name: p.grad.clone() for name, p in self.parameters.items() if p.grad is not None}

    def _whole(self, **options: bool) -> AbstractContextManager:
        return self.trainer.strategy.model.summon_full_params(self.model, **options)


class FSDP2Backend(ShardedBackend):
    def __init__(self, trainer: Any, module: nn.Module, ranks: Ranks) -> None:
        if trainer.strategy.device_mesh["tensor_parallel"].size() > 1:
            raise ValueError(
                "PastAccuracyMonitor gives each rank other samples, which tensor parallelism forbids. "
                "Use tensor_parallel_size=1, or run PastAccuracy on the saved model afterwards."
            )
        super().__init__(trainer, module, ranks)
        self.device = trainer.strategy.root_device
        self._reshard()

    def _reshard(self) -> None:
        """A forward pass with no backward leaves the root's parameters gathered."""
        for module in self.model.modules():
            if is_a(module, "FSDPModule"):
                module.reshard()  # type: ignore[operator]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        try:
            with super().evaluating():
                yield
        finally:
            self._reshard()

    def tensors(self) -> AbstractContextManager[dict[str, Tensor]]:  # type: ignore[override]
        self._reshard()
        return super().tensors()

    def copy_out(self, tensor: Tensor) -> Tensor:
        return super().copy_out(_whole(tensor.detach()))

    def copy_in(self, tensor: Any, value: Tensor) -> None:
        from torch.distributed.tensor import DTensor, distribute_tensor  # slow to import

        if isinstance(tensor, DTensor):
            value = distribute_tensor(value.to(self.device), tensor.device_mesh, tensor.placements).to_local()
            tensor = tensor.to_local()
        super().copy_in(tensor, value)

    def full_grads(self) -> dict[str, Tensor]:
        return {name: _whole(p.grad) for name, p in self.parameters.items() if p.grad is not None}


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_a(tensor, "DTensor") else tensor
