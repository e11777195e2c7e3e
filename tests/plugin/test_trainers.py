"""The Trainers that people have: the change is that of the weights which get deployed, and training is unharmed."""

from copy import deepcopy
from pathlib import Path

import lightning.pytorch as pl
import pandas as pd
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks as C
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pastacc import Gate, PastAccuracyMonitor, Probe
from lightning_pastacc.plugin.strategies import check_strategy
from tests.kit import QUIET, Model, Steps, accuracy, baseline, blobs, fit, mislabelled, network, same, trainer, weights

PAST = blobs(1000)


def check(make=lambda: Model(network(norm=True)), others=list, first=True, tolerance=1e-6, **settings):
    def train(*monitors):
        model = make()
        torch.manual_seed(0)
        fit(model, *([*monitors, *others()] if first else [*others(), *monitors]), **{"max_epochs": 4, **settings})
        return model

    monitor = PastAccuracyMonitor(PAST, method=Probe(300), every_n_train_steps=5)
    model, plain = train(monitor), train()
    assert same(weights(model), weights(plain))
    report = monitor.report
    assert report.actual.before == pytest.approx(accuracy(make(), PAST), abs=tolerance)
    assert report.actual.after == pytest.approx(accuracy(make_plain(model), PAST), abs=tolerance)
    assert report.estimated.covers(report.actual.delta)
    assert all(report.ef.values())
    assert all(
        parameter.grad is None or torch.equal(parameter.grad, other.grad)
        for parameter, other in zip(model.parameters(), plain.parameters())
    )
    assert len(report.ef) == 4
    return model, monitor


def make_plain(model):
    """A pruned layer's weight is no leaf, which `deepcopy` refuses."""
    for module in model.modules():
        if hasattr(module, "weight_orig"):
            module.weight = module.weight.detach()
    return model


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_precisions(precision):
    model, monitor = check(precision=precision, tolerance=0.01)
    model.evaluated = 0
    assert monitor.estimate(model).estimated.covers(0)
    assert model.evaluated == 300


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_cuda(precision):
    model, monitor = check(precision=precision, accelerator="cuda", devices=1, tolerance=0.01)
    model.evaluated = 0
    monitor.prepare(model)
    assert (model.evaluated <= 2 * 256, model.device.type) == (True, "cpu")


@pytest.mark.parametrize("settings", [{"accumulate_grad_batches": 3}, {"barebones": True}])
def test_trainer_settings(settings):
    check(**settings)


def test_manual_optimisation():
    class Manual(Model):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()
            self.optimizers().zero_grad()

    check(Manual)


@pytest.mark.parametrize("whole", [True, False])
def test_compile(whole):
    def make():
        return (
            torch.compile(Model(), backend="aot_eager")
            if whole
            else Model(torch.compile(network(), backend="aot_eager"))
        )

    _, monitor = check(make)
    plain = Model()
    plain.load_state_dict(baseline(monitor.engine).weights.tensors)
    assert monitor.estimate(plain).estimated.delta == pytest.approx(0, abs=1e-6)


class Unfreeze(C.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.net[0])

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 2:
            self.make_trainable(pl_module.net[0])


OTHERS = {
    "swa": lambda: C.StochasticWeightAveraging(0.1, swa_epoch_start=2, annealing_epochs=1, device=None),
    "ema": lambda: C.WeightAveraging(avg_fn=get_ema_avg_fn(0.9)),
    "pruning": lambda: C.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2),
    "pruning kept": lambda: C.ModelPruning(
        "l1_unstructured", parameter_names=["weight"], amount=0.2, make_pruning_permanent=False
    ),
    "unfreezing": Unfreeze,
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("name", OTHERS)
def test_other_callbacks_in_either_order(name, first):
    if name == "ema" and not hasattr(C, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    check(others=lambda: [OTHERS[name]()], first=first)


def test_weights_swapped_in_by_the_modules_own_hook():
    class Swaps(Model):
        def on_train_end(self):
            self.net.load_state_dict(network(seed=5).state_dict())

    model, _ = check(Swaps)
    assert "on_train_end" not in vars(model)


def test_rollback_undoes_pruning():
    model, monitor = Model(), PastAccuracyMonitor(PAST, gate=Gate(0.01, rollback=True))
    fit(model, OTHERS["pruning kept"](), monitor, data=mislabelled(blobs(100)))
    assert torch.equal(model(PAST.tensors[0]), Model()(PAST.tensors[0]))


def test_the_tuner_makes_no_update():
    model, monitor = Model(), PastAccuracyMonitor(PAST)
    made, data = trainer(monitor), DataLoader(blobs(40), 10)
    Tuner(made).lr_find(model, data, num_training=15, update_attr=False)
    assert monitor.history == []
    made.fit(model, data)
    assert monitor.report.actual.before == pytest.approx(accuracy(Model(), PAST))


def test_fast_dev_run_keeps_nothing():
    model, monitor = Model(), PastAccuracyMonitor(PAST, dirpath="state")
    fit(model, monitor, fast_dev_run=True)
    assert monitor.report is None
    assert model.evaluated < 100
    assert not Path("state/state.json").exists()


def test_the_pytorch_lightning_namespace():
    class Old(Steps, pytorch_lightning.LightningModule):
        pass

    model, monitor = Old(), PastAccuracyMonitor(PAST)
    settings = {**QUIET, "logger": pytorch_lightning.loggers.TensorBoardLogger("tb"), "enable_checkpointing": True}
    pytorch_lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[monitor], **settings).fit(
        model, DataLoader(blobs(40))
    )
    assert monitor.report.actual.after == pytest.approx(accuracy(model, PAST))


def test_two_monitors_log_apart_and_checkpoints_still_load():
    model, pasts, saver = Model(), (PAST, blobs(200, 5)), C.ModelCheckpoint("checkpoints")
    fit(model, *map(PastAccuracyMonitor, pasts), saver, logger=CSVLogger("csv", "", ""), enable_checkpointing=True)
    logged = pd.read_csv("csv/metrics.csv").max()
    for prefix, past in zip(("pastacc", "pastacc_2"), pasts):
        assert logged[f"{prefix}/accuracy_after"] == pytest.approx(accuracy(model, past))
    assert same(weights(Model.load_from_checkpoint(saver.best_model_path)), weights(model))
    assert torch.load(saver.best_model_path, weights_only=True)["lightning_pastacc"].keys() == {"pastacc", "pastacc_2"}


def test_batch_hooks_apply_as_in_a_test():
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(blobs(40), 10)

        def on_after_batch_transfer(self, batch, index):
            return batch[0] / 2 + self.trainer.training * torch.randn_like(batch[0]), batch[1]

    model, monitor = Model(), PastAccuracyMonitor(PAST)
    trainer(monitor).fit(model, datamodule=Data())
    assert monitor.report.actual.after == pytest.approx(
        accuracy(model, TensorDataset(PAST.tensors[0] / 2, PAST.tensors[1]))
    )


def test_a_diverged_update_is_rolled_back():
    model, monitor = Model(lr=float("inf")), PastAccuracyMonitor(PAST, method=Probe(100), gate=Gate(1.0, rollback=True))
    deployed = deepcopy(model)
    fit(model, monitor, logger=CSVLogger("csv"))
    assert (monitor.report.verdict, monitor.report.actual.after) == ("reject", 0)
    assert same(weights(model), weights(deployed))


def test_a_grown_head_is_compared_with_the_deployed_model():
    monitor = PastAccuracyMonitor(PAST)
    fit(deployed := Model(network(classes=6)), monitor)
    fit(grown := Model(network(classes=10)), monitor)
    actual = monitor.report.actual
    assert (actual.before, actual.after) == pytest.approx((accuracy(deployed, PAST), accuracy(grown, PAST)))
    assert "net.2.bias was (6,) and is now (10,)" in monitor.report.reason


def test_deepspeed_is_refused():
    with pytest.raises(ValueError, match="does not support DeepSpeedStrategy"):
        check_strategy(object.__new__(pl.strategies.DeepSpeedStrategy))  # it cannot be built without CUDA
