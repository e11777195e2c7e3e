"""What a Trainer adds to running a model: its precision and its batch hooks.

Classes are matched by name, which serves the `lightning.pytorch` and `pytorch_lightning` namespaces alike.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from lightning_pastacc.core.backend import Backend
from lightning_pastacc.core.ranks import Ranks


def is_a(value: Any, *names: str) -> bool:
    return any(cls.__name__ in names for cls in type(value).__mro__)


def overrides(value: Any, hook: str) -> bool:
    """Whether the user's class defines a hook of Lightning's."""
    owner = next((cls for cls in type(value).__mro__ if hook in vars(cls)), None)
    return owner is not None and owner.__name__ not in ("ModelHooks", "DataHooks")


class HookedBackend(Backend):
    """Batches pass the three transfer hooks of the data module or else the model, as in `trainer.test`."""

    def __init__(
        self, model: nn.Module, ranks: Ranks | None = None, progress: bool | None = None, data: Any = None
    ) -> None:
        super().__init__(model, ranks, progress)
        names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        self._hooks = [getattr(data if overrides(data, name) else model, name, None) for name in names]

    def transfer(self, batch: Any) -> Any:
        before, move, after = self._hooks
        if not (before and move and after):  # a plain nn.Module
            return super().transfer(batch)
        return after(move(before(batch, 0), self.device, 0), 0)


class TrainerBackend(HookedBackend):
    def __init__(self, trainer: Any, module: nn.Module, ranks: Ranks) -> None:
        bar = trainer.progress_bar_callback
        super().__init__(module, ranks, bar is not None and getattr(bar, "is_enabled", True), trainer.datamodule)
        self.trainer, self.module = trainer, module
        # A candidate that the Trainer has not converted to its own dtype keeps the one it has.
        own = module is trainer.lightning_module or "mixed" in str(trainer.precision)
        self.plugin = trainer.precision_plugin if own else None

    def precision(self) -> AbstractContextManager:
        return self.plugin.forward_context() if self.plugin else nullcontext()

    def transfer(self, batch: Any) -> Any:
        return super().transfer(self.plugin.convert_input(batch) if self.plugin else batch)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Hooks that augment only while `trainer.training` must leave the past alone."""
        stage, self.trainer.testing = self.trainer.state.stage, True
        try:
            with super().evaluating():
                yield
        finally:
            self.trainer.state.stage = stage

    def trainable(self) -> list[str]:
        unfreezing = any(is_a(callback, "BaseFinetuning") for callback in self.trainer.callbacks)
        return list(self.parameters) if unfreezing else super().trainable()
