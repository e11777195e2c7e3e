"""One fit of the runner, under any strategy, and what is measured around it."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from hydra.utils import instantiate
from lightning.pytorch import Callback, LightningModule, Trainer
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset
from torchmetrics.functional.classification import multiclass_accuracy

from lightning_pastacc.core.evaluation.outputs import as_logits, check_shapes
from lightning_pastacc.core.evaluation.predict import default_predict
from lightning_pastacc.core.models.module import ModuleModel
from lightning_pastacc.experiments.models import Classifier
from lightning_pastacc.plugin.logs import Logs
from lightning_pastacc.plugin.strategies import model_for, shards


class Training:
    """Holds the deployed network. One that is a LightningModule brings its own training step and optimiser."""

    def __init__(self, cfg: DictConfig, network: nn.Module, folder: Path) -> None:
        self.cfg, self.network, self.folder = cfg, network, folder
        self.loggers = self._loggers("")

    def _loggers(self, version: str) -> list[Any]:
        return [instantiate(logger, save_dir=str(self.folder), version=version) for logger in self.cfg.logger.values()]

    def fit(
        self, data: TensorDataset, epochs: int, lr: float, callbacks: Sequence[Callback] = (), name: str = ""
    ) -> Trainer:
        cfg = self.cfg
        # A spawned worker's CSVLogger would delete the file of the fit before, so each gets a folder of its own.
        loggers = self._loggers(name) if "spawn" in str(cfg.strategy.strategy) else self.loggers
        arguments = {**instantiate(cfg.trainer), **instantiate(cfg.strategy), "max_epochs": epochs}
        trainer = Trainer(
            **arguments, default_root_dir=self.folder, callbacks=list(callbacks), logger=bool(name) and loggers
        )
        sharded = shards(trainer.strategy)
        module = deepcopy(self.network) if sharded else self.network  # a model can be sharded only once
        if not isinstance(module, LightningModule):
            module = Classifier(module, partial(instantiate(cfg.optimizer), lr=lr))
        trainer.fit(
            module,
            DataLoader(data, cfg.batch_size, shuffle=True, drop_last=len(data) % cfg.batch_size == 1 < len(data)),
        )
        if sharded:
            plain = self.network if isinstance(self.network, LightningModule) else Classifier(self.network)
            ModuleModel(plain).load(model_for(trainer, module, fitting=False).snapshot())
        return trainer

    def time_test(self, past: Sequence[TensorDataset]) -> float:
        """Seconds that `trainer.test` takes on one device."""
        trainer = Trainer(**instantiate(self.cfg.trainer), devices=1, logger=False)
        module, data = Classifier(deepcopy(self.network)), ConcatDataset[Any](past)
        loader = DataLoader(data, self.cfg.test_batch_size, generator=torch.Generator())
        clock = perf_counter()
        trainer.test(module, loader, verbose=False)
        return perf_counter() - clock


class NewData(Callback):
    """Logs accuracy on the update's own test part: the gain that the operator weighs against the loss on the past."""

    def __init__(self, data: TensorDataset, update: int, batch_size: int) -> None:
        self.data, self.update, self.batch_size = data, update, batch_size

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.before = self._accuracy(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values = {"accuracy_before": self.before, "accuracy_after": self._accuracy(trainer, pl_module)}
        Logs(trainer, "new_data").log(values, self.update)

    def _accuracy(self, trainer: Trainer, module: LightningModule) -> float:
        model = model_for(trainer, module, fitting=True)
        with model.evaluating():
            batches = DataLoader(self.data, self.batch_size)
            scores = torch.cat([check_shapes(model.run(default_predict, b), len(b[1]))[0] for b in batches])
        logits = as_logits(scores.cpu(), probabilities=False)
        return float(multiclass_accuracy(logits, self.data.tensors[1], logits.shape[1], average="micro"))
