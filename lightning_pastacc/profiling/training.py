"""Train one configuration under a `WeightProfiler`, with the runner's data and models."""

import inspect
import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, TensorDataset

from lightning_pastacc.experiments.data import Data, as_data, hold_out, take
from lightning_pastacc.experiments.models import Classifier, build_network
from lightning_pastacc.profiling.profiler import WeightProfiler
from lightning_pastacc.profiling.records import Record

EVALUATION_BATCH = 500


class ScoredClassifier(Classifier):
    """Logs the metrics that `WeightProfiler` looks for."""

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        loss = super().training_step(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=len(batch[1]))
        return loss

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self._score("val", *batch)

    def test_step(self, batch: Sequence[Tensor]) -> None:
        self._score("test", *batch)

    def _score(self, stage: str, inputs: Tensor, labels: Tensor) -> None:
        logits = self(inputs)
        right = (logits.argmax(1) == labels) & logits.isfinite().all(1)
        scores = {f"{stage}_acc": right.float().mean(), f"{stage}_loss": F.cross_entropy(logits, labels)}
        self.log_dict(scores, batch_size=len(labels))


def train(config: dict[str, Any], folder: Path) -> Record:
    """Half of the data's test samples give the validation curve, and the other half the final accuracy."""
    settings = config["training"]
    data, _ = _load(json.dumps(config["data"]))
    train_set = _subset(data.train, settings["train_samples"])
    val_set, test_set = hold_out(_subset(data.test, settings["test_samples"]), every=2)
    seed_everything(config["seed"], verbose=False)
    module = ScoredClassifier(_network(config["model"], data), instantiate(config["optimizer"], _partial_=True))
    profiler = WeightProfiler(folder, config)
    callbacks: list[Callback] = [profiler]
    if settings["patience"] is not None:
        callbacks.append(EarlyStopping("val_acc", mode="max", patience=settings["patience"]))
    own = {"max_epochs": settings["epochs"], "callbacks": callbacks, "logger": False, "num_sanity_val_steps": 0}
    trainer = Trainer(**{"devices": 1, **instantiate(config["trainer"], _convert_="all"), **own})
    if trainer.world_size > 1:
        raise ValueError("pastacc-profile trains each run on one device. Remove trainer.devices and trainer.num_nodes.")
    trainer.fit(module, _batches(train_set, settings["batch_size"], config["seed"]), _batches(val_set))
    trainer.test(module, _batches(test_set), verbose=False)
    return profiler.record


def _network(model: dict[str, Any], data: Data) -> torch.nn.Module:
    factory = instantiate(model, _partial_=True, _convert_="all")
    try:
        inspect.signature(factory.func).bind_partial(**factory.keywords)
    except TypeError as error:
        raise ValueError(f"{model['_target_']} {error}. Remove it, as in '~grid.model.activation'.") from error
    return build_network(factory, data)


def data_checksum(data_config: dict[str, Any]) -> str:
    """Tells edited files at one path apart, so that their old records are not taken for new ones."""
    return _load(json.dumps(data_config))[1]


@lru_cache(maxsize=1)
def _load(data_config: str) -> tuple[Data, str]:
    data, digest = as_data(instantiate(json.loads(data_config), _convert_="all")), xxhash.xxh3_64()
    for tensor in (*data.train.tensors, *data.test.tensors):
        digest.update(tensor.contiguous().numpy().data)
    return data, digest.hexdigest()


def _subset(dataset: TensorDataset, size: int | None) -> TensorDataset:
    if size is None:
        return dataset
    return take(dataset, torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[:size])


def _batches(dataset: TensorDataset, size: int = EVALUATION_BATCH, seed: int | None = None) -> DataLoader:
    """Whole batches are cut from the tensors. With a seed they are for training: shuffled, and never of one sample."""
    if seed is None:
        sampler = BatchSampler(SequentialSampler(dataset), size, drop_last=False)
    else:
        order = RandomSampler(dataset, generator=torch.Generator().manual_seed(seed))
        sampler = BatchSampler(order, size, drop_last=len(dataset) % size == 1)  # BatchNorm refuses a lone sample
    return DataLoader(dataset, sampler=sampler, batch_size=None)
