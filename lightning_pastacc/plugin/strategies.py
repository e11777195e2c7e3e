"""Which backend serves which strategy."""

from typing import Any

from torch import nn

from lightning_pastacc.core.backend import Backend
from lightning_pastacc.core.ranks import Ranks
from lightning_pastacc.plugin.backends import HookedBackend, TrainerBackend, is_a
from lightning_pastacc.plugin.distributed import ProcessGroup
from lightning_pastacc.plugin.sharded import FSDP1Backend, FSDP2Backend


def check_strategy(strategy: Any) -> None:
    if is_a(strategy, "DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"):
        raise ValueError(
            f"PastAccuracyMonitor does not support {type(strategy).__name__}, which keeps weights and gradients out "
            "of its reach. Use ddp or fsdp, or run PastAccuracy on the saved model afterwards."
        )
    if is_a(strategy, "FSDPStrategy") and not strategy.kwargs.get("use_orig_params", True):
        raise ValueError("PastAccuracyMonitor needs parameters by name. Leave FSDPStrategy's use_orig_params on.")


def shards(strategy: Any) -> bool:
    return is_a(strategy, "FSDPStrategy", "ModelParallelStrategy")


def backend_for(trainer: Any, module: nn.Module, fitting: bool) -> Backend:
    """Ranks share the work during a fit. Outside one each process works alone, unless the model is sharded."""
    if trainer is None:
        return HookedBackend(module)
    strategy, kind = trainer.strategy, TrainerBackend
    if module is trainer.lightning_module and shards(strategy):
        kind = FSDP1Backend if is_a(strategy, "FSDPStrategy") else FSDP2Backend
    sharded = kind is not TrainerBackend
    shared = trainer.world_size > 1 and (fitting or sharded)
    return kind(trainer, module, ProcessGroup(strategy.root_device, lockstep=sharded) if shared else Ranks())
