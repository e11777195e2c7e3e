"""`PastAccuracyMonitor`: the engine as a Lightning callback."""

import os
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_info

from lightning_pastacc.core.data.past import PastData
from lightning_pastacc.core.engine import AnyModel, PastAccuracy
from lightning_pastacc.core.evaluation.predict import Predict
from lightning_pastacc.core.gate import Gate
from lightning_pastacc.core.methods.method import Method
from lightning_pastacc.core.methods.regression import Regression
from lightning_pastacc.core.models.model import Model
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.training_run import TrainingRun, contained
from lightning_pastacc.plugin import compat
from lightning_pastacc.plugin.adapters import HookedModel, TrainerModel
from lightning_pastacc.plugin.averaging import SwapWatch
from lightning_pastacc.plugin.charts import draw_charts
from lightning_pastacc.plugin.handoff import Handoff
from lightning_pastacc.plugin.logs import Logs
from lightning_pastacc.plugin.namespaces import Callback, LightningModule, Trainer
from lightning_pastacc.plugin.strategies import check_strategy, model_for


class PastAccuracyMonitor(Callback):
    """After each fit, tells what it did to accuracy on all the past test data.

    Args:
        past: The test data: a map-style Dataset, a DataLoader, or a mapping of names to either.
        method: "probe", "boundary" or "gradsum", or an instance such as `Probe(budget=500)`.
        predict: `predict(model, batch)`, which returns (logits, targets). The default reads `(x, y, ...)` batches,
            and dict batches with `labels` or `label`.
        verify_every: A full pass follows every k-th update. With 0, only `verify` runs one.
        gate: The limits by which an update is adopted or rejected.
        dirpath: A folder in which results, history and the adopted weights last. By default they stay in memory.
        on_estimate: Called on every rank with the report, as soon as it has an estimate.
        every_n_train_steps: Also estimate this often during training.
        seed: What the draws derive from. The global generators are not touched.
        name: What logged names start with. The default is "pastacc".

    Example:
        >>> import torch
        >>> from lightning import LightningModule, Trainer
        >>> class Classifier(LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.weight = torch.nn.Parameter(torch.eye(3))
        ...     def forward(self, x):
        ...         return x @ self.weight
        ...     def training_step(self, batch):
        ...         return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=1.0)
        >>> x = torch.randn(5000, 3, generator=torch.Generator().manual_seed(0))
        >>> past = torch.utils.data.TensorDataset(x, x.argmax(1))
        >>> mislabelled = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x.argmin(1)), batch_size=500)
        >>> monitor = PastAccuracyMonitor(past, gate=Gate(max_drop=0.01, rollback=True))
        >>> Trainer(max_epochs=1, callbacks=[monitor], barebones=True).fit(Classifier(), mislabelled)
        >>> monitor.report.verdict, monitor.report.rolled_back
        ('reject', True)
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
        if verify_every > 1 and not self._engine.process.method.probes:
            raise ValueError(
                "A weights-only method needs every update verified. Use verify_every=1, or method='probe'."
            )
        if every_n_train_steps is not None and every_n_train_steps < 1:
            raise ValueError(f"every_n_train_steps must be 1 or more, or None, not {every_n_train_steps}.")
        if name is not None and not re.fullmatch(r"\w[\w-]*", name):
            raise ValueError(f"name starts logged names and a file name: use letters, digits, _ and -, not {name!r}.")
        self.verify_every = verify_every
        self.every_n_train_steps = every_n_train_steps
        self.on_estimate = on_estimate
        self.name = name
        self._prefix = name or "pastacc"
        self._handoff = Handoff()
        self._laid_out: set[str] = set()  # the TensorBoard folders that have our layout
        self._idle = False  # the latest fit made no update
        self._saved: dict[str, Any] | None = None  # our part of the checkpoint that the fit resumes from
        self._trainer: Trainer | None = None
        self._run: TrainingRun | None = None
        self._watch = SwapWatch()
        self._looked_at = 0  # the step of the latest estimate during training
        self._open = ExitStack()

    # The engine's interface

    @property
    def engine(self) -> PastAccuracy:
        if received := self._handoff.receive():
            self._engine.ledger.state = received.state or self._engine.ledger.state
            self._engine.latest = None
            self._idle = not received.updated
        return self._engine

    @property
    def report(self) -> Report | None:
        """The latest report. `None` during a fit, and after one that trained nothing or was interrupted."""
        engine = self.engine
        return engine.latest if self._idle else engine.report

    @property
    def history(self) -> list[Report]:
        """One report for each update."""
        return self.engine.history

    @property
    def regression(self) -> Regression | None:
        """What a weights-only method has learnt from the earlier updates."""
        return self.engine.regression

    def add_past(self, data: PastData, name: str | None = None) -> None:
        """Add a data set. See `PastAccuracy.add_past`."""
        self.engine.add_past(data, name)

    def remove_past(self, name: str) -> None:
        """Retire a data set. See `PastAccuracy.remove_past`."""
        self.engine.remove_past(name)

    def prepare(self, model: AnyModel, *, adopt: bool = False) -> None:
        """Evaluate a model ahead of time. See `PastAccuracy.prepare`."""
        adapted = self._adapted(model)
        if isinstance(adapted, HookedModel):
            adapted.before_fit = True
        self.engine.prepare(adapted, adopt=adopt)

    def estimate(self, model: AnyModel) -> Report:
        """Estimate the change to any model, and record nothing. See `PastAccuracy.estimate`."""
        return self.engine.estimate(self._adapted(model))

    def verify(self, model: AnyModel) -> Report:
        """Measure the change to any model exactly, and record it. See `PastAccuracy.verify`."""
        return self.engine.verify(self._adapted(model))

    def _adapted(self, model: Any) -> Model:
        """The model with the precision and the hooks of its Trainer, or else of the last one."""
        trainer = self._trainer
        with suppress(AttributeError, RuntimeError):  # a plain module, or one that no Trainer has seen
            trainer = model.trainer if compat.is_a(model.trainer, "Trainer") else trainer
        return model_for(trainer, model, fitting=False)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_engine": self.engine,
            "_trainer": None,
            "_run": None,
            "_watch": SwapWatch(),
            "_open": ExitStack(),
        }

    # Hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run = None
        if stage != "fit":
            return
        check_strategy(trainer.strategy)
        self.engine.latest = None
        self._idle = True
        self._saved = None
        self._trainer = trainer
        self._handoff.in_worker = compat.is_spawned(trainer)
        monitors = [callback for callback in compat.callbacks_of(trainer) if isinstance(callback, PastAccuracyMonitor)]
        place = [monitor for monitor in monitors if monitor.name == self.name].index(self)
        self._prefix = (self.name or "pastacc") + (f"_{place + 1}" if place else "")
        compat.run_last(trainer, monitors)
        self._watch = SwapWatch([*compat.callbacks_of(trainer), pl_module])

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch.see_training(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = model_for(trainer, pl_module, fitting=True)
        assert isinstance(model, TrainerModel)
        session = self._open.enter_context(self.engine.open(model))
        if getattr(trainer, "fast_dev_run", False):  # check the past and the model, and keep nothing
            session.check()
            return
        saved = self._saved
        self._saved = None
        self._looked_at = trainer.global_step
        session.amend(placement=model.placement)
        start = self._watch.evaluated(model)  # as the sanity check has shown them
        self._run = TrainingRun(session, self.verify_every, trainer.global_step, saved, start)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._watch.see_training(pl_module)
        if self.every_n_train_steps and trainer.global_step % self.every_n_train_steps == 0:
            self._look(trainer, to_loggers=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_end(trainer, pl_module)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._watch.suspects and trainer.state.fn == "fit" and (batch_idx, dataloader_idx) == (0, 0):
            with contained("Watching the validation"):
                self._watch.see_validation(model_for(trainer, pl_module, fitting=True))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refresh the live estimate if a callback monitors it: it is about to be read."""
        watched = (str(getattr(callback, "monitor", "")) for callback in compat.callbacks_of(trainer))
        if self.every_n_train_steps and any(key.startswith(f"{self._prefix}/live") for key in watched):
            self._look(trainer, to_loggers=False)

    def _look(self, trainer: Trainer, to_loggers: bool) -> None:
        """Estimate during training, once for each step's weights."""
        if self._run and self._looked_at != trainer.global_step:
            self._looked_at = trainer.global_step
            with contained("The estimate during training"):
                step = self._run.step_offset + trainer.global_step
                Logs(trainer, self._prefix).live(self._run.look(), step, to_loggers)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        compat.after_own_train_end(pl_module, partial(self._finish, trainer))

    def _finish(self, trainer: Trainer) -> None:
        run = self._run
        self._run = None
        with self._open, contained("Reporting"):
            if run is None:
                return
            logs = Logs(trainer, self._prefix)
            listeners = {"Logging": logs.estimate, "on_estimate": self._announce}
            evaluated = partial(self._watch.evaluated, run.session.model)
            report = run.finish(trainer.global_step, listeners, evaluated)
            self._watch = SwapWatch()
            self._engine.latest = report
            logs.result(report, self.history)
            with contained("Drawing the charts"):
                draw_charts(logs.loggers, self._prefix, report, self.regression, self._laid_out)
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

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._run:
            with contained("Adding the update's start to the checkpoint"):
                ours = self._run.checkpoint(ended=compat.training_is_over(trainer))
                checkpoint.setdefault("lightning_pastacc", {})[self._prefix] = ours

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get("lightning_pastacc", {}).get(self._prefix)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._open.close()  # the run stays, for a checkpoint that is written now

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved and self.engine.ledger.current().fits.get(self._saved["token"]) is False:
            warnings.warn(
                "The checkpoint's update was interrupted after its last step, so this fit trained nothing, and the "
                "update has no report or verdict. Call monitor.verify(model) to get them.",
                stacklevel=2,
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self._handoff.in_worker and trainer.local_rank == 0:
            ledger = self._engine.ledger
            self._handoff.send(None if ledger.store else ledger.state, updated=self._engine.latest is not None)
