"""What a Trainer adds to running a model: its precision and its batch hooks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from lightning_pastacc.core.models.module import ModuleModel
from lightning_pastacc.core.models.ranks import Ranks
from lightning_pastacc.plugin.compat import HOOK_NAME_ATTRIBUTE, as_if_testing, callbacks_of, is_a, overrides
from lightning_pastacc.plugin.namespaces import Trainer


class HookedModel(ModuleModel):
    """Batches pass the three transfer hooks of the data module or else the model, as in `trainer.test`."""

    ignored_attributes = ModuleModel.ignored_attributes | {HOOK_NAME_ATTRIBUTE}

    def __init__(
        self, module: nn.Module, ranks: Ranks | None = None, progress: bool | None = None, data: Any = None
    ) -> None:
        super().__init__(module, ranks, progress)
        names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        self._hooks = [getattr(data if overrides(data, name) else module, name, None) for name in names]

    def transfer(self, batch: Any) -> Any:
        before, move, after = self._hooks
        if not (before and move and after):  # a plain nn.Module
            return super().transfer(batch)
        return after(move(before(batch, 0), self.device, 0), 0)


class TrainerModel(HookedModel):
    """Runs in the Trainer's precision, and obeys its progress bar."""

    def __init__(self, trainer: Trainer, module: nn.Module, ranks: Ranks) -> None:
        bar = trainer.progress_bar_callback
        progress = bar is not None and getattr(bar, "is_enabled", True)
        super().__init__(module, ranks, progress, getattr(trainer, "datamodule", None))
        self.trainer = trainer
        # A candidate that the Trainer has not converted to its own dtype keeps the one it has.
        own = module is trainer.lightning_module or "mixed" in str(trainer.precision)
        self.plugin = trainer.precision_plugin if own else None

    def precision(self) -> AbstractContextManager:
        return self.plugin.forward_context() if self.plugin else nullcontext()

    def transfer(self, batch: Any) -> Any:
        return super().transfer(self.plugin.convert_input(batch) if self.plugin else batch)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with as_if_testing(self.trainer), super().evaluating():
            yield

    def trainable(self) -> list[str]:
        unfreezing = any(is_a(callback, "BaseFinetuning") for callback in callbacks_of(self.trainer))
        return list(self.parameters) if unfreezing else super().trainable()
