"""Adapters for models whose parameters are split among ranks: FSDP and FSDP2."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lightning_pastacc.core.models.names import plain_name
from lightning_pastacc.core.models.placement import Placement
from lightning_pastacc.core.models.ranks import Ranks
from lightning_pastacc.core.models.weights import EXTRA_STATE, Shapes
from lightning_pastacc.plugin.adapters import TrainerModel
from lightning_pastacc.plugin.compat import is_a
from lightning_pastacc.plugin.namespaces import Trainer


class ShardedModel(TrainerModel):
    """Sharded parameters have no stand-ins, so gradients come from `.grad`, which holds the mean over ranks.

    Every rank returns that mean, and their sum is the total.
    """

    def placed(self, last_fit: Placement | None) -> AbstractContextManager:  # type: ignore[override]
        """Its shards stay where the strategy has them."""
        self.backward_batch = self.placement.batch_size
        return nullcontext()

    def put_layers_back(self, shapes: Shapes) -> None:
        """FSDP swaps parameters in and out of the layers by itself."""

    def other_entries(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """The extra state, layer by layer: a sharded `state_dict` would gather every weight again."""
        return {name: layer.get_extra_state() for name, layer in self._with_extra_state().items()}

    def load_entries(self, entries: Mapping[str, Any]) -> None:
        layers = self._with_extra_state()
        for name, value in entries.items():
            layers[name].set_extra_state(value)

    def _with_extra_state(self) -> dict[str, nn.Module]:
        layers = self.module.named_modules()
        own = ((path, m) for path, m in layers if type(m).get_extra_state is not nn.Module.get_extra_state)
        return {plain_name(f"{path}.{EXTRA_STATE}"): layer for path, layer in own}

    def trainable(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def gradient(self, objective: Callable[[], Tensor], names: Sequence[str]) -> dict[str, Tensor | None]:
        self.module.zero_grad()  # only at the ends of a fit, where no step is pending
        with torch.enable_grad(), self.differentiable():
            objective().backward()
        grads = self.full_grads()
        self.module.zero_grad()
        return {name: grads.get(name) for name in names}

    def full_grads(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def slope(self, objective: Callable[[], Tensor], direction: Mapping[str, Tensor]) -> Tensor:
        raise NotImplementedError("Sharded parameters have no forward-mode derivatives.")


class FSDP1Model(ShardedModel):
    def __init__(self, trainer: Trainer, module: nn.Module, ranks: Ranks) -> None:
        super().__init__(trainer, module, ranks)
        self.module: Any = trainer.strategy.model
        self.device = trainer.strategy.root_device

    def run[T](self, predict: Callable[[Any, Any], T], batch: Any, dataloader_idx: int = 0) -> T:
        """Only a call of the root wrapper gathers its parameters, so `predict` runs inside one."""
        if self.module is self.subject:  # `configure_model` has wrapped its parts
            return super().run(predict, batch, dataloader_idx)
        forward = self.subject.forward

        errors = []

        def inside(batch: Any) -> T | None:
            with patch.object(self.subject, "forward", forward):
                try:
                    return predict(self.subject, batch)
                except Exception as error:  # the wrapper must end its pass, or it refuses every later call
                    errors.append(error)
                    return None

        batch = self.transfer(batch, dataloader_idx)
        with self.precision(), patch.object(self.subject, "forward", inside):
            result = self.module(batch)
        if errors:
            raise errors[0]
        return result

    @contextmanager
    def tensors(self) -> Iterator[dict[str, Tensor]]:
        with self._whole(), super().tensors() as live:
            yield live

    def full_grads(self) -> dict[str, Tensor]:
        with self._whole(writeback=False, with_grads=True):
            return {name: p.grad.clone() for name, p in self.parameters.items() if p.grad is not None}

    def _whole(self, **options: bool) -> AbstractContextManager:
        from torch.distributed.fsdp import FullyShardedDataParallel  # slow to import

        return FullyShardedDataParallel.summon_full_params(self.module, **options)


class FSDP2Model(ShardedModel):
    def __init__(self, trainer: Trainer, module: nn.Module, ranks: Ranks) -> None:
        if trainer.strategy.device_mesh["tensor_parallel"].size() > 1:  # type: ignore[attr-defined]
            raise ValueError(
                "PastAccuracyMonitor gives each rank other samples, which tensor parallelism forbids. "
                "Use tensor_parallel_size=1, or run PastAccuracy on the saved model afterwards."
            )
        super().__init__(trainer, module, ranks)
        self.device = trainer.strategy.root_device
        self._reshard()

    def _reshard(self) -> None:
        """A forward pass with no backward leaves the root's parameters gathered."""
        for module in self.module.modules():
            if is_a(module, "FSDPModule"):
                module.reshard()  # type: ignore[operator]

    def leave_eval(self) -> None:
        self._reshard()
        super().leave_eval()

    def tensors(self) -> AbstractContextManager[dict[str, Tensor]]:  # type: ignore[override]
        self._reshard()
        return super().tensors()

    def whole(self, tensor: Tensor) -> Tensor:
        return _whole(tensor.detach())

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
