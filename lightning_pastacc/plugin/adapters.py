"""What Lightning adds to running a model: its hooks, and its Trainer's device and precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_pastacc.core.models.module import ModuleModel
from lightning_pastacc.core.models.placement import Placement, has_accelerator
from lightning_pastacc.core.models.ranks import Ranks
from lightning_pastacc.core.models.traces import Traces
from lightning_pastacc.plugin import compat
from lightning_pastacc.plugin.compat import is_a, overrides
from lightning_pastacc.plugin.namespaces import Trainer

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class HookedModel(ModuleModel):
    """Goes through the hooks that `trainer.test` does: those that set the mode, and those that transfer a batch.

    `before_fit` says that a fit is to follow, of which nothing may be known yet.
    """

    ignored_attributes = ModuleModel.ignored_attributes | {compat.HOOK_NAME_ATTRIBUTE}

    def __init__(
        self, module: nn.Module, ranks: Ranks | None = None, progress: bool | None = None, data: Any = None
    ) -> None:
        super().__init__(module, ranks, progress)
        owners = {name: data if overrides(data, name) else module for name in TRANSFER_HOOKS}
        self._hooks = [getattr(owner, name, None) for name, owner in owners.items()]
        self.mixes_datasets &= not any(overrides(owner, name) for name, owner in owners.items())
        self.before_fit = False
        self._may_fork = False

    def placed(self, last_fit: Placement | None) -> AbstractContextManager:  # type: ignore[override]
        self._may_fork = last_fit.forks if last_fit else self.before_fit
        return super().placed(last_fit)

    def transfer(self, batch: Any, dataloader_idx: int) -> Any:
        before, move, after = self._hooks
        if not (before and move and after):  # a plain nn.Module
            return super().transfer(batch, dataloader_idx)
        batch = before(self.convert(batch), dataloader_idx)
        return after(move(batch, self.device, dataloader_idx), dataloader_idx)

    def enter_eval(self) -> None:
        super().enter_eval()
        self._call_mode_hook("eval")

    def leave_eval(self) -> None:
        if not self._call_mode_hook("train"):
            super().leave_eval()

    def _call_mode_hook(self, mode: str) -> bool:
        """Call the module's own hook for tests, or else for validation. Returns whether it has one."""
        names = (f"on_{stage}_model_{mode}" for stage in ("test", "validation"))
        if name := next((name for name in names if overrides(self.subject, name)), None):
            with compat.with_some_trainer(self.subject):
                getattr(self.subject, name)()
        return name is not None

    def trainable(self) -> list[str]:
        """Where there is an accelerator, a backward pass starts threads that make one in a forked process fail."""
        spoils_fork = self._may_fork and self.device.type == "cpu" and has_accelerator()
        return [] if spoils_fork else self.will_train()

    def will_train(self) -> list[str]:
        return super().trainable()


class TrainerModel(HookedModel):
    """Runs on the Trainer's device and in its precision, and obeys its progress bar."""

    def __init__(self, trainer: Trainer, module: nn.Module, ranks: Ranks) -> None:
        bar = trainer.progress_bar_callback
        progress = bar is not None and getattr(bar, "is_enabled", True)
        super().__init__(module, ranks, progress, getattr(trainer, "datamodule", None))
        self.trainer = trainer
        # A candidate that the Trainer has not converted to its own dtype keeps the one it has.
        own = module is trainer.lightning_module or "mixed" in str(trainer.precision)
        self.plugin = trainer.precision_plugin if own and not self._is_int8 else None

    @property
    def placement(self) -> Placement:
        """How its Trainer runs it."""
        trainer = self.trainer
        device = trainer.strategy.root_device
        with self.precision():
            autocast = torch.is_autocast_enabled(device.type)
        dtype = str(self.dtype).removeprefix("torch.")
        return Placement(str(device), dtype, autocast, compat.training_batch_size(trainer), compat.forks(trainer))

    @contextmanager
    def placed(self, last_fit: Placement | None) -> Iterator[None]:  # type: ignore[override]
        """The Trainer at hand counts, and not the one that the folder remembers. In a fit it has placed the model."""
        placement = self.placement
        if last_fit and placement.batch_size is None:  # as in the parent of spawned processes
            placement = replace(placement, batch_size=last_fit.batch_size)
        in_fit = self.trainer.state.fn == "fit" and self.trainer.state.status == "running"
        if in_fit and self.subject is self.trainer.lightning_module:
            self.backward_batch = placement.batch_size
            yield
        else:
            with super().placed(placement):
                yield

    def precision(self) -> AbstractContextManager:
        return self.plugin.forward_context() if self.plugin else nullcontext()

    def convert(self, batch: Any) -> Any:
        return self.plugin.convert_input(batch) if self.plugin else batch

    def traces(self) -> Traces:
        """Mode hooks may also switch the strategy's wrapper, and an optimiser that has modes, as schedule-free do."""
        trainer = self.trainer
        if self.subject is not trainer.lightning_module or trainer.model is None:
            return super().traces()
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        return Traces({*self.layers(), trainer.model}, groups)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with compat.as_if_testing(self.trainer), super().evaluating():
            yield

    def will_train(self) -> list[str]:
        unfreezing = any(is_a(callback, "BaseFinetuning") for callback in compat.callbacks_of(self.trainer))
        return list(self.parameters) if unfreezing else super().will_train()
