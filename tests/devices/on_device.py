"""Tests on the simulated device. test_devices.py runs them in a process of their own."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_pastacc import Gate, GradSum, PastAccuracy, PastAccuracyMonitor, Probe
from tests.devices import simdevice
from tests.devices.simdevice import DEVICE, on_sim
from tests.kit import Model, accuracy, blobs, fit, mislabelled, network, same, updated, weights

PAST = blobs(3000)


class Watched(Model):
    """`counter.ran` has the device and the dtype of each pass in eval mode."""

    def __init__(self):
        super().__init__(network(norm=True))
        self.counter.ran = set()

    def forward(self, x):
        logits = super().forward(x)
        if not self.training:
            self.counter.ran.add((logits.device.type, logits.dtype))
        return logits


@pytest.mark.parametrize("method", [Probe(300), "boundary", "gradsum", GradSum(max_bytes=2000)])
@pytest.mark.parametrize("float64", [True, False])
def test_the_change_is_the_cpus_and_training_is_unchanged(method, float64, monkeypatch):
    monkeypatch.setattr(simdevice, "FLOAT64", float64)
    monitor = PastAccuracyMonitor(PAST, method=method, every_n_train_steps=2)
    models = [Watched(), Watched()]
    for seed in range(2):
        before = accuracy(models[0], PAST)
        for model, callbacks in zip(models, ([], [monitor])):
            torch.manual_seed(seed)
            fit(model, *callbacks, seed=seed, **on_sim())
        assert same(*map(weights, models))
        assert monitor.report.actual.per_dataset["past"].before == pytest.approx(before)
        assert monitor.report.actual.per_dataset["past"].after == pytest.approx(accuracy(models[0], PAST))
        assert all(monitor.report.ef.values())
        monitor.add_past(blobs(50, seed + 5))


def test_the_last_layers_ef_is_the_cpus():
    reports = []
    for settings in ({}, on_sim()):
        monitor = PastAccuracyMonitor(blobs(3000, classes=30))
        fit(Model(network(classes=30)), monitor, **settings)
        reports.append(monitor.report)
    assert [report.ef_scope for report in reports] == ["last layer"] * 2
    assert reports[1].ef == pytest.approx(reports[0].ef, rel=0.01)


@pytest.mark.parametrize("precision", [None, "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("verbs", ["same monitor", "new monitor", "engine"])
def test_the_verbs_run_as_the_fit_did_and_put_the_model_back(precision, verbs):
    settings = {"method": Probe(300, draws=50), "dirpath": "state", "gate": Gate(0.2, rollback=True)}
    model = Watched()
    monitor = PastAccuracyMonitor(PAST, verify_every=0, **settings)
    fit(model, monitor, **on_sim(precision))
    as_in_the_fit = set(model.counter.ran)
    if verbs != "same monitor":
        model = deepcopy(model)  # which has no Trainer
        monitor = (PastAccuracy if verbs == "engine" else PastAccuracyMonitor)(PAST, **settings)
    trained = weights(model)
    model.evaluated = 0
    report = monitor.verify(model)
    monitor.prepare(model)
    assert (report.update, report.estimated.covers(report.actual.delta)) == (1, True)
    assert model.counter.ran == as_in_the_fit
    assert model.evaluated < 4200  # one pass
    model.net[0].weight.data.neg_()
    assert monitor.verify(model).rolled_back
    assert model.device.type == "cpu"
    assert same(weights(model), trained)


def test_copies_to_the_host_do_not_grow_with_the_batches():
    model = Watched()
    monitor = PastAccuracyMonitor(DataLoader(blobs(20_000), 20), method=Probe(1000, draws=500))
    fit(model, monitor, **on_sim())
    simdevice.calls.clear()
    simdevice.moved.clear()
    fit(model, monitor, **on_sim())
    copies, waits = (sum(n for (kind, _), n in simdevice.calls.items() if kind == k) for k in ("to host", "wait"))
    size = sum(n for (kind, _), n in simdevice.moved.items() if kind == "to host")
    state = model.state_dict().values()
    assert copies <= 3 * len(state) + 50  # for over 1,000 batches
    assert waits == 0
    assert size <= 22_000 * (4 * 4 + 8) + 10 * sum(tensor.nbytes for tensor in state)


def test_labels_and_loss_weights_may_stay_on_the_host():
    def predict(model, batch):
        return model(batch[0]), batch[1].cpu()

    def reports(device):
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]), reduction="none")
        engine = PastAccuracy(blobs(300), method=GradSum(loss), predict=predict)
        engine.prepare(network().to(device))
        engine.verify(updated(network()).to(device))
        engine.add_past(blobs(50, 5))
        return engine.verify(updated(network(), 2).to(device)), engine.regression.x

    (on_device, points), (on_cpu, expected) = reports(DEVICE), reports("cpu")
    assert on_device.actual == on_cpu.actual
    assert on_device.ef == pytest.approx(on_cpu.ef, rel=1e-4)
    assert points == pytest.approx(expected, rel=1e-4)


class Split(nn.Module):
    def __init__(self, net, devices):
        super().__init__()
        self.parts = nn.ModuleList(part.to(device) for part, device in zip(deepcopy(net)[::2], devices))

    def forward(self, x):
        hidden = self.parts[0](x).tanh()
        return self.parts[1](hidden.to(self.parts[1].weight.device))


@pytest.mark.parametrize("devices", [(DEVICE, "cpu"), ("cpu", DEVICE)])
def test_a_model_on_two_devices(devices):
    def report(devices):
        engine = PastAccuracy(PAST, method="gradsum")
        engine.prepare(Split(network(), devices))
        return engine.verify(Split(updated(network()), devices))

    split, whole = report(devices), report(("cpu", "cpu"))
    assert split.actual == whole.actual
    assert split.ef == pytest.approx(whole.ef, rel=1e-4)


def test_a_rollback_on_the_device():
    model = Watched()
    monitor = PastAccuracyMonitor(PAST, gate=Gate(0.01, rollback=True))
    fit(model, monitor, data=mislabelled(blobs(100)), **on_sim("bf16-mixed"))
    assert monitor.report.rolled_back
    assert same(weights(model), weights(Watched()))
