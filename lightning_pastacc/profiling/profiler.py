"""The callback that records a run."""

import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from lightning_pastacc.plugin.compat import is_a
from lightning_pastacc.plugin.namespaces import Callback
from lightning_pastacc.profiling.records import CURVES, SUFFIX, Record, load_record, save_record
from lightning_pastacc.profiling.statistics import SHARDED, named_layers, weight_statistics


class WeightProfiler(Callback):
    """Saves weight statistics and the learning curve after each epoch, in a new file in `dirpath` for each fit.

    `config` describes the run, and defaults to the module's `hparams`. The other arguments name metrics that
    the module logs. The final accuracy is the last `val_accuracy`, until a `trainer.test` logs `test_accuracy`.
    """

    def __init__(
        self,
        dirpath: str | Path = "profiles",
        config: Mapping[str, Any] | None = None,
        *,
        val_accuracy: str = "val_acc",
        val_loss: str = "val_loss",
        train_loss: str = "train_loss",
        test_accuracy: str = "test_acc",
    ) -> None:
        self.dirpath = Path(dirpath)
        self.config = config
        self.metrics = dict(zip(CURVES, (val_accuracy, val_loss, train_loss)))
        self.test_accuracy = test_accuracy
        self._file: str | None = None
        self._validated = False

    @property
    def record(self) -> Record:
        """The latest fit, as saved."""
        if self._file is None:
            raise RuntimeError(
                f"This process has profiled no fit. Read saved ones with load_records('{self.dirpath}')."
            )
        return load_record(self.dirpath / self._file)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if is_a(trainer.strategy, "DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy", "XLAFSDPStrategy"):
            raise ValueError(f"WeightProfiler cannot run under {type(trainer.strategy).__name__}. {SHARDED}")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            statistics, curves = self._rows_so_far(trainer, pl_module)
            config = json.loads(json.dumps(pl_module.hparams if self.config is None else self.config, default=_plain))
            self._file = f"{uuid4().hex}{SUFFIX}"
            self._save(Record(config, list(named_layers(pl_module)), trainer.max_epochs, statistics, curves))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._validated = False

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._validated = True

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        logged = trainer.callback_metrics  # reading them may sum across ranks, so every rank does
        if not trainer.is_global_zero:
            return
        point = [
            float(logged.get(name, math.nan)) if self._validated or curve == "train_loss" else math.nan
            for curve, name in self.metrics.items()
        ]
        record, layers = self.record, dict(zip(named_layers(pl_module), weight_statistics(pl_module)))
        row = [layers.get(name, np.full(record.statistics.shape[2:], np.nan)) for name in record.layers]
        statistics, curves = np.concatenate([record.statistics, [row]]), np.vstack([record.curves, point])
        self._save(replace(record, statistics=statistics, curves=curves))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero and not trainer.fast_dev_run:
            self._finish(self.metrics["val_accuracy"], float(self.record.curve("val_accuracy")[-1]))

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        accuracy = trainer.callback_metrics.get(self.test_accuracy)
        if trainer.is_global_zero and accuracy is not None and self._saved() and self.record.finished:
            self._finish(self.test_accuracy, float(accuracy))

    def state_dict(self) -> dict[str, Any]:
        return {"file": self._file}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._file = state_dict["file"] and Path(state_dict["file"]).name

    def _rows_so_far(self, trainer: Any, pl_module: Any) -> tuple[np.ndarray, np.ndarray]:
        """A resumed fit copies its earlier epochs, and leaves their file as it is. Epochs not on file are NaN."""
        now = weight_statistics(pl_module)
        rows = trainer.current_epoch + 1
        statistics, curves = np.full((rows, *now.shape), np.nan), np.full((rows, len(CURVES)), np.nan)
        statistics[-1] = now
        if trainer.global_step and self._saved():
            earlier = self.record
            known = min(rows, earlier.epochs + 1)
            statistics[:known], curves[:known] = earlier.statistics[:known], earlier.curves[:known]
        return statistics, curves

    def _finish(self, metric: str, accuracy: float) -> None:
        record = replace(self.record, finished=True)
        if math.isfinite(accuracy):
            record = replace(record, final_accuracy=accuracy, final_metric=metric)
        else:
            warnings.warn(
                f"WeightProfiler found no {metric!r} for the last epoch, so this run has no final accuracy yet. Log "
                f"it, name your own metric with val_accuracy=..., or log {self.test_accuracy!r} in trainer.test.",
                stacklevel=2,
            )
        self._save(record)

    def _saved(self) -> bool:
        return self._file is not None and (self.dirpath / self._file).exists()

    def _save(self, record: Record) -> None:
        save_record(record, self.dirpath / str(self._file))


def _plain(value: Any) -> Any:
    """What JSON keeps of a setting that it has no type for."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
