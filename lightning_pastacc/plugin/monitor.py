"""`PastAccuracyMonitor`: the engine as a Lightning callback."""

import os
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_info
from torch import nn

from lightning_pastacc.core.backend import Backend
from lightning_pastacc.core.engine import PastAccuracy
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.methods import Method
from lightning_pastacc.core.outputs import Predict
from lightning_pastacc.core.past import PastData
from lightning_pastacc.core.regression import Regression
from lightning_pastacc.core.results import Report
from lightning_pastacc.plugin.backends import is_a, overrides
from lightning_pastacc.plugin.charts import draw_charts
from lightning_pastacc.plugin.fit import Fit, contained
from lightning_pastacc.plugin.handoff import Handoff
from lightning_pastacc.plugin.logs import Logs
from lightning_pastacc.plugin.namespaces import Callback
from lightning_pastacc.plugin.strategies import backend_for, check_strategy


class PastAccuracyMonitor(Callback):
    """After each fit, tells what it did to accuracy on all the past test data. docs/api.md describes the arguments.

    >>> monitor = PastAccuracyMonitor(past_test_set, gate=Gate(max_drop=0.01))
    >>> Trainer(callbacks=[monitor]).fit(model, new_data)
    >>> print(monitor.report)
    """

    def __init__(
        self,
        past: PastData,
        *,
        method: str | Method = "probe",
        predict: Predict | None = None,
        verify_every: int = 1,
        gate: Gate | None = None,
        dirpath: str | os.PathLike | None = None,
        on_estimate: Callable[[Report], Any] | None = None,
        every_n_train_steps: int | None = None,
        seed: int = 0,
        name: str | None = None,
    ) -> None:
        self._engine = PastAccuracy(past, method=method, predict=predict, gate=gate, dirpath=dirpath, seed=seed)
        if not (isinstance(verify_every, int) and verify_every >= 0):
            raise ValueError(f"verify_every must be a whole number, 0 or more, not {verify_every!r}.")
        if verify_every > 1 and self._engine.settings.method.budget is None:
            raise ValueError(
                "A weights-only method needs every update verified. Use verify_every=1, or method='probe'."
            )
        if every_n_train_steps is not None and every_n_train_steps < 1:
            raise ValueError(f"every_n_train_steps must be 1 or more, or None, not {every_n_train_steps}.")
        if name is not None and not re.fullmatch(r"\w[\w-]*", name):
            raise ValueError(f"name starts logged names and a file name: use letters, digits, _ and -, not {name!r}.")
        self.verify_every, self.every_n_train_steps, self.on_estimate = verify_every, every_n_train_steps, on_estimate
        self.name, self._prefix = name, name or "pastacc"
        self._handoff, self._laid_out = Handoff(), set[str]()
        self._idle = False  # the latest fit made no update
        self._saved: dict[str, Any] | None = None
        self._trainer: Any = None
        self._fit: Fit | None = None
        self._open = ExitStack()

    # The engine's interface

    @property
    def engine(self) -> PastAccuracy:
        if received := self._handoff.receive():
            self._engine.ledger.state = received[0] or self._engine.ledger.state
            self._engine.latest, self._idle = None, not received[1]
        return self._engine

    @property
    def report(self) -> Report | None:
        """The latest report. `None` during a fit, and after one that trained nothing or was interrupted."""
        engine = self.engine
        return engine.latest if self._idle else engine.report

    @property
    def history(self) -> list[Report]:
        return self.engine.history

    @property
    def regression(self) -> Regression | None:
        return self.engine.regression

    def add_past(self, data: PastData, name: str | None = None) -> None:
        self.engine.add_past(data, name)

    def remove_past(self, name: str) -> None:
        self.engine.remove_past(name)

    def prepare(self, model: nn.Module) -> None:
        self.engine.prepare(self._backend(model))

    def estimate(self, model: nn.Module) -> Report:
        return self.engine.estimate(self._backend(model))

    def verify(self, model: nn.Module) -> Report:
        return self.engine.verify(self._backend(model))

    def _backend(self, model: Any) -> Backend:
        """With the precision and the hooks of the model's Trainer, or else of the last one."""
        trainer = self._trainer
        with suppress(AttributeError, RuntimeError):  # a plain module, or one that no Trainer has seen
            trainer = model.trainer if is_a(model.trainer, "Trainer") else trainer
        return backend_for(trainer, model, fitting=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": self.engine, "_trainer": None, "_fit": None, "_open": ExitStack()}

    # Hooks

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._fit = None
        if stage != "fit":
            return
        check_strategy(trainer.strategy)
        self.engine.latest, self._idle, self._saved, self._trainer = None, True, None, trainer
        self._handoff.in_worker = hasattr(trainer.strategy.launcher, "get_extra_results")
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, PastAccuracyMonitor)]
        place = [monitor for monitor in monitors if monitor.name == self.name].index(self)
        self._prefix = (self.name or "pastacc") + (f"_{place + 1}" if place else "")
        # Averaging and pruning callbacks set the final weights in their own on_train_end, so ours must come later.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda c: (is_a(c, "Checkpoint"), c in monitors))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        session = self._open.enter_context(self.engine.open(backend_for(trainer, pl_module, fitting=True)))
        if trainer.fast_dev_run:  # check the past and the model, and keep nothing
            session.check()
        else:
            saved, self._saved = self._saved, None
            self._fit = Fit(session, trainer, Logs(trainer, self._prefix), self.verify_every, saved)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._fit and self.every_n_train_steps and trainer.global_step % self.every_n_train_steps == 0:
            self._fit.look(to_loggers=True)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """A callback that monitors the live estimate is about to read it, and must not get an earlier step's."""
        watched = (str(getattr(callback, "monitor", "")) for callback in trainer.callbacks)
        if self._fit and self.every_n_train_steps and any(key.startswith(f"{self._prefix}/live") for key in watched):
            self._fit.look(to_loggers=False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if not overrides(pl_module, "on_train_end"):
            return self._finish(trainer)
        own = pl_module.on_train_end  # it runs after every callback's, and may swap in averaged weights

        def then_finish() -> None:
            vars(pl_module).pop("on_train_end", None)
            own()
            self._finish(trainer)

        pl_module.on_train_end = then_finish

    def _finish(self, trainer: Any) -> None:
        fit, self._fit = self._fit, None
        with self._open, contained("Reporting"):
            if fit:
                report = self._engine.latest = fit.finish(self._announce)
                fit.logs.result(report, self.history)
                draw_charts(fit.logs.loggers, self._prefix, report, self.regression, self._laid_out)
                rank_zero_info(f"{self._prefix}: update {report.update}: {report.summary}")
                if report.verdict == "reject" and trainer.checkpoint_callback and trainer.is_global_zero:
                    warnings.warn(
                        f"Update {report.update} was rejected. {report.reason} ModelCheckpoint's files hold the "
                        "rejected weights: judge one with monitor.estimate(model) before you deploy it.",
                        stacklevel=2,
                    )

    def _announce(self, report: Report) -> None:
        self._engine.latest = report
        if self.on_estimate:
            self.on_estimate(report)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit:
            with contained("Adding the update's start to the checkpoint"):
                checkpoint.setdefault("lightning_pastacc", {})[self._prefix] = self._fit.checkpoint()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get("lightning_pastacc", {}).get(self._prefix)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._open.close()  # the fit stays, for a checkpoint that is written now

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._saved and self.engine.ledger.current().fits.get(self._saved["token"]) is False:
            warnings.warn(
                "The checkpoint's update was interrupted after its last step, so this fit trained nothing, and the "
                "update has no report or verdict. Call monitor.verify(model) to get them.",
                stacklevel=2,
            )

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and self._handoff.in_worker and trainer.local_rank == 0:
            ledger = self._engine.ledger
            self._handoff.send(None if ledger.store else ledger.state, updated=self._engine.latest is not None)
