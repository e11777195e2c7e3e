import random
from copy import deepcopy
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_pastacc import Gate, PastAccuracyMonitor, Probe
from lightning_pastacc.reporting.forgetting import forgetting
from tests.kit import Items, Model, accuracy, blobs, fit, network, python, same, trainer, weights

PAST = blobs(3000)


@pytest.mark.parametrize("method", ["probe", "boundary", "gradsum"])
def test_actual_equals_torchmetrics(method):
    model, monitor = Model(network(norm=True)), PastAccuracyMonitor(PAST, method=method)
    old = deepcopy(model)
    fit(model, monitor)
    actual = monitor.report.actual
    assert actual.delta == pytest.approx(accuracy(model, PAST) - accuracy(old, PAST), abs=1e-6)
    by_class = np.subtract(accuracy(model, PAST, None), accuracy(old, PAST, None))
    assert [part.delta for part in actual.per_class.values()] == pytest.approx(by_class, abs=1e-6)
    assert f"{100 * actual.delta:+.2f}" in str(monitor.report)


class Noisy(Items):
    """Draws from every global generator, without changing its samples."""

    def __getitem__(self, index):
        random.random(), np.random.rand(), torch.rand(1)
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "gradsum"},
        {"method": "boundary"},
        {"method": Probe(100), "verify_every": 2, "every_n_train_steps": 3},
    ],
)
def test_training_is_bit_identical(settings):
    def train(watched):
        model = Model(network(norm=True))
        model.net[2].eval()  # the user's own choice must survive
        pl.seed_everything(0)
        callbacks = [PastAccuracyMonitor(DataLoader(Noisy(blobs(300)), 50, shuffle=True), **settings)] * watched
        for seed in range(3):
            fit(model, *callbacks, seed=seed, max_epochs=2, accumulate_grad_batches=2)
            for monitor in callbacks:
                monitor.add_past(Noisy(blobs(30, seed + 10)))
        return weights(model), [m.training for m in model.modules()], (random.random(), np.random.rand(), torch.rand(1))

    (plain, *rest), (watched, *watched_rest) = train(False), train(True)
    assert same(plain, watched)
    assert rest == watched_rest


@pytest.mark.parametrize(
    ("method", "budget", "draws"), [(Probe(200, draws=100), 200, 100), ("boundary", 0, 1500), ("gradsum", 0, 0)]
)
def test_forward_passes_are_counted(method, budget, draws):
    model, counts = Model(), {}

    class AfterTraining(pl.Callback):
        def on_train_end(self, *_):
            counts["trained"] = model.evaluated

    monitor = PastAccuracyMonitor(
        PAST, method=method, on_estimate=lambda r: counts.update(estimated=model.evaluated, report=r)
    )
    fit(model, monitor)
    for seed in range(3):
        model.evaluated = 0
        fit(model, AfterTraining(), monitor, seed=seed)
        assert counts["estimated"] - counts["trained"] == counts["report"].samples == budget
        assert counts["report"].actual is None
        assert 3000 <= model.evaluated <= 3000 + 256 + budget + draws + 4  # a class's lone sample is doubled


class NoForward(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(
    ("make", "past", "message"),
    [
        (NoForward, PAST, "NoForward has no forward"),
        (Model, TensorDataset(PAST.tensors[0], PAST.tensors[1] + 1), "outside the logits' range"),
        (Model, TensorDataset(*PAST.tensors, PAST.tensors[1]), "Pass predict="),
    ],
)
@pytest.mark.parametrize("fast_dev_run", [False, True])
def test_refusals_come_before_training(make, past, message, fast_dev_run):
    model = make()
    untrained = weights(model)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, PastAccuracyMonitor(past), fast_dev_run=fast_dev_run)
    assert same(weights(model), untrained)


def test_predict_serves_a_model_with_no_forward():
    model, monitor = (
        NoForward(),
        PastAccuracyMonitor(PAST, predict=lambda module, batch: (module.net(batch[0]), batch[1])),
    )
    fit(model, monitor)
    assert monitor.report.actual.after == pytest.approx(accuracy(model.net, PAST))


def test_logs_have_rising_steps_over_three_trainers():
    model, monitor = Model(), PastAccuracyMonitor({"=cmd()": PAST}, gate=Gate(0.5))
    loggers = [CSVLogger("csv", "", ""), TensorBoardLogger("tb", "", "")]
    for seed in range(3):
        fit(model, monitor, seed=seed, logger=loggers)
    table, events = pd.read_csv("csv/metrics.csv"), EventAccumulator("tb").Reload()
    expected = {
        "estimated_delta": lambda r: r.estimated.delta,
        "estimated_low": lambda r: r.estimated.low,
        "estimated_high": lambda r: r.estimated.high,
        "actual_delta": lambda r: r.actual.delta,
        "accuracy_after": lambda r: r.actual.after,
        "verdict": lambda r: 1,
        "ef_boundary/class_2": lambda r: r.ef[2],
        "estimated_delta/class_2": lambda r: r.estimated.per_class[2].delta,
        "actual_delta/class_2": lambda r: r.actual.per_class[2].delta,
    }
    for name, value in expected.items():
        rows, scalars = table.dropna(subset=f"pastacc/{name}"), events.Scalars(f"pastacc/{name}")
        assert list(rows.step) == [scalar.step for scalar in scalars] == [1, 2, 3]
        for logged in (list(rows[f"pastacc/{name}"]), [scalar.value for scalar in scalars]):
            assert logged == pytest.approx([value(report) for report in monitor.history])
    assert "custom_scalars__config__" in events.Tags()["tensors"]
    assert set(pd.read_csv("csv/pastacc_details.csv").query("kind == 'dataset'").name) == {"'=cmd()"}


def test_tensorboard_gets_the_regression():
    model, monitor, logger = Model(), PastAccuracyMonitor(PAST, method="gradsum"), TensorBoardLogger("tb", "", "")
    for seed in range(2):
        fit(model, monitor, seed=seed, logger=logger)
    assert EventAccumulator("tb").Reload().Tags()["images"] == ["pastacc/regression"]


def test_a_thousand_classes_make_rows_not_columns():
    past = blobs(9000, classes=1000)
    fit(
        Model(network(classes=1000)), PastAccuracyMonitor(past, method=Probe(draws=20)), logger=CSVLogger("csv", "", "")
    )
    assert len(pd.read_csv("csv/metrics.csv").columns) < 20
    assert len(pd.read_csv("csv/pastacc_details.csv").query("kind == 'class'")) == len(past.tensors[1].unique())


def test_200_fits_of_one_step():
    model, monitor = Model(), PastAccuracyMonitor(blobs(30))
    for _ in range(200):
        fit(model, monitor, max_steps=1)
    assert [report.update for report in monitor.history] == list(range(1, 201))


def test_a_second_fit_after_max_epochs_is_no_update():
    model, monitor = Model(), PastAccuracyMonitor(PAST)
    made = fit(model, monitor, logger=CSVLogger("csv", "", ""))
    logged = Path("csv/metrics.csv").read_text()
    made.fit(model, DataLoader(blobs(40)))
    assert (monitor.report, len(monitor.history)) == (None, 1)
    assert Path("csv/metrics.csv").read_text() == logged


def test_forgetting_worked_out_on_paper():
    """Class 1 is predicted above a threshold, which the updates move from 0 to 1.5, -0.5 and 2.5."""

    class Threshold(Model):
        def forward(self, x):
            return x - self.net.bias

        def training_step(self, batch):
            self.net.bias.data.fill_(self.target)

    def ones_at(*values):
        return TensorDataset(torch.tensor(values)[:, None], torch.ones(len(values), dtype=torch.long))

    model, monitor = Threshold(nn.Linear(1, 1)), PastAccuracyMonitor({"a": ones_at(-0.25, 1.0, 2.0, 3.0)})
    model.net.bias.data.zero_()
    for model.target, name, data in (
        (1.5, "b", ones_at(0.5, 4.0)),
        (-0.5, "c", ones_at(1.25)),
        (2.5, "d", ones_at(9.0)),
    ):
        fit(model, monitor)
        monitor.add_past(data, name)
    assert [report.actual.delta for report in monitor.history] == pytest.approx([-1 / 4, 3 / 6, -5 / 7])
    table = forgetting(monitor.history)
    assert table.transfer.to_dict() == {"a": -0.5, "b": 0, "c": -1}
    assert table.forgetting.to_dict() == {"a": 0.75, "b": 0.5, "c": 1}


@pytest.mark.parametrize("shown", [True, False])
def test_the_progress_bar_obeys_the_trainer(shown, monkeypatch):
    titles = []
    monkeypatch.setattr(
        "lightning_pastacc.core.evaluation.reader.tqdm",
        lambda batches, title, *_, **__: titles.append(title) or batches,
    )
    fit(Model(), PastAccuracyMonitor(PAST), enable_progress_bar=shown)
    assert ("Past: full pass" in titles) == bool(titles) == shown


def test_trouble_after_training_costs_no_weights():
    model, plain = Model(), Model()

    def predict(module, batch):
        if module.trainer.global_step:
            raise OSError("the disk is gone")
        return module(batch[0]), batch[1]

    monitor = PastAccuracyMonitor(PAST, predict=predict, gate=Gate(0.0, rollback=True), on_estimate=lambda _: 1 / 0)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="PastAccuracyMonitor: .* failed"):
        fit(model, monitor)
    torch.manual_seed(0)
    fit(plain)
    assert same(weights(model), weights(plain))
    assert (monitor.report.verdict, monitor.report.change) == ("undecided", None)
    assert "the disk is gone" in monitor.report.reason


def test_validate_and_test_are_not_updates():
    class Tested(Model):
        def test_step(self, batch):
            pass

    model, monitor = Tested(), PastAccuracyMonitor(PAST)
    fit(model, monitor)
    trainer(monitor).test(model, DataLoader(blobs(10)), verbose=False)
    assert monitor.history == [monitor.report]


def test_importing_is_light_and_leaves_lightnings_logger():
    code = """
import sys, lightning
from lightning_utilities.core import rank_zero
log, known = rank_zero.log, set(sys.modules)
from lightning_pastacc import *
assert rank_zero.log is log
print(*{name.split(".")[0] for name in set(sys.modules) - known})
"""
    assert not {"hydra", "torchvision", "matplotlib", "pandas", "sklearn"} & set(python("-c", code).stdout.split())
