"""Which adapter serves which strategy."""

from typing import Any

from torch import nn

from lightning_pastacc.core.models.model import Model
from lightning_pastacc.core.models.module import model_of
from lightning_pastacc.core.models.ranks import Ranks
from lightning_pastacc.plugin.adapters import HookedModel, TrainerModel
from lightning_pastacc.plugin.compat import is_a
from lightning_pastacc.plugin.distributed import ProcessGroup
from lightning_pastacc.plugin.namespaces import Trainer
from lightning_pastacc.plugin.sharded import FSDP1Model, FSDP2Model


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


def model_for(trainer: Trainer | None, given: Any, fitting: bool) -> Model:
    """Adapt a model. Ranks share the work during a fit; outside one each works alone, unless the model is sharded."""
    if not isinstance(given, nn.Module):
        return model_of(given)
    if trainer is None:
        return HookedModel(given)
    strategy = trainer.strategy
    sharded = given is trainer.lightning_module and shards(strategy)
    shared = trainer.world_size > 1 and (fitting or sharded)
    ranks = ProcessGroup(strategy.root_device, lockstep=sharded) if shared else Ranks()
    if not sharded:
        return TrainerModel(trainer, given, ranks)
    return (FSDP1Model if is_a(strategy, "FSDPStrategy") else FSDP2Model)(trainer, given, ranks)
