"""Every reach into Lightning's private parts, each with its reason.

Classes are matched by name, which serves the `lightning.pytorch` and `pytorch_lightning` namespaces alike.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch.utils._pytree import tree_leaves

from lightning_pastacc.plugin.namespaces import LightningModule, Trainer

# Lightning notes in the module which hook is running, and that is no setting of the model's.
HOOK_NAME_ATTRIBUTE = "_current_fx_name"


def is_a(value: Any, *names: str) -> bool:
    return any(cls.__name__ in names for cls in type(value).__mro__)


def overrides(value: Any, hook: str) -> bool:
    """Whether the user's class defines a hook. Lightning's own `is_overridden` knows only one namespace."""
    owner = next((cls for cls in type(value).__mro__ if hook in vars(cls)), None)
    return owner is not None and owner.__name__ not in ("ModelHooks", "DataHooks", "Callback")


def callbacks_of(trainer: Trainer) -> list[Any]:
    """The Trainer's own list of callbacks, which its class does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined]


def run_last(trainer: Trainer, ours: list[Any]) -> None:
    """Move callbacks behind all others but the checkpoints. Averaging and pruning set the final weights in theirs."""
    # A new list, since Lightning is iterating over the old one.
    ordered = sorted(callbacks_of(trainer), key=lambda callback: (is_a(callback, "Checkpoint"), callback in ours))
    trainer.callbacks = ordered  # type: ignore[attr-defined]


def after_own_train_end(module: LightningModule, work: Callable[[], None]) -> None:
    """Run `work` after the module's `on_train_end`, which follows every callback's, and may swap in other weights."""
    if not overrides(module, "on_train_end"):
        return work()
    own = module.on_train_end

    def then_work() -> None:
        vars(module).pop("on_train_end", None)
        own()
        work()

    module.on_train_end = then_work  # type: ignore[method-assign]


def is_spawned(trainer: Trainer) -> bool:
    """Whether this fit runs in workers that return no callback state. Only their launcher's class shows it."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def forks(trainer: Trainer) -> bool:
    """Whether its processes are forked, as by `ddp_fork` and `ddp_notebook`. Only their launcher knows."""
    return getattr(trainer.strategy.launcher, "_start_method", "") == "fork"


def training_batch_size(trainer: Trainer) -> int | None:
    """The smallest among the training loaders that state one. They may be nested in lists and dicts."""
    samplers = (getattr(loader, "batch_sampler", None) for loader in tree_leaves(trainer.train_dataloader))
    return min(filter(None, (getattr(sampler, "batch_size", None) for sampler in samplers)), default=None)


@contextmanager
def with_some_trainer(module: Any) -> Iterator[None]:
    """Let a mode hook call `super()`, which asks the Trainer for the model, on a module that no Trainer runs."""
    own = module._trainer
    if own is None or own.lightning_module is not module:
        module._trainer = SimpleNamespace(model=module)
    try:
        yield
    finally:
        module._trainer = own


def wandb_name(logger: Any, name: str) -> str:
    """A metric's name with the WandbLogger's `prefix`, which it keeps to itself."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{name}" if logger._prefix else name


def training_is_over(trainer: Trainer) -> bool:
    """Whether no step is left. The last checkpoint is written before `on_train_end`, so no hook can tell."""
    epochs = trainer.current_epoch + trainer.is_last_batch
    may_stop = epochs >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
    out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
    out_of_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= epochs
    return bool(out_of_steps or out_of_epochs or (trainer.should_stop and may_stop))


@contextmanager
def as_if_testing(trainer: Trainer) -> Iterator[None]:
    """Set the Trainer's stage, so that hooks which augment only while `trainer.training` leave the past alone."""
    stage = trainer.state.stage
    trainer.testing = True
    try:
        yield
    finally:
        trainer.state.stage = stage
