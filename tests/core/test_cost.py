"""What an update costs, counted in forward passes, copies and bytes."""

import gc
from collections import Counter
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pastacc import Gate, PastAccuracy, PastAccuracyMonitor, load_adopted
from lightning_pastacc.core.evaluation import reader
from lightning_pastacc.core.models import copies
from tests.kit import Model, accuracy, blobs, fit, mislabelled, network, same, step, weights

CLASSES = 40
PAST = blobs(4000, classes=CLASSES)
NEW = blobs(40, 1, classes=CLASSES)


class Counting(nn.Module):
    """Counts how often each sample runs under each value of its weights."""

    def __init__(self):
        super().__init__()
        self.net = step(network(classes=CLASSES), blobs(2000, 3, classes=CLASSES), steps=60, lr=1)
        self.log = SimpleNamespace(runs=Counter())

    def forward(self, x):
        if not self.training:
            version = self.net[0].weight.sum().item()
            self.log.runs.update({(version, *row) for row in x.tolist()})  # a lone sample is doubled in its batch
        return self.net(x)


@pytest.mark.parametrize("gate", [None, Gate(0.1), Gate(0.002, max_class_drop=0.02)])
def test_no_sample_runs_twice_under_one_model(gate):
    model = Model(Counting(), lr=0.01)
    runs = model.net.log.runs
    monitor = PastAccuracyMonitor(PAST, gate=gate)
    fit(model, monitor, data=NEW)
    assert runs.total() <= 2 * 4000 + 40  # the checks of a new model run a few twice
    for _ in range(3):
        before = accuracy(model, PAST)
        runs.clear()
        fit(model, monitor, data=NEW)
        assert max(runs.values()) == 1
        assert runs.total() == 4000 + 128 * (2 if monitor.report.since_adopted else 1)  # a replay of each earlier model
        assert monitor.report.actual.delta == pytest.approx(accuracy(model, PAST) - before, abs=1e-6)
        assert (len(monitor.report.ef), monitor.report.ef_scope) == (CLASSES, "last layer")


def test_a_gate_with_two_references_shares_its_samples():
    model = Model(Counting())
    monitor = PastAccuracyMonitor(PAST, gate=Gate(0.01))
    fit(model, monitor, data=mislabelled(blobs(200, classes=CLASSES)))
    assert monitor.report.verdict == "reject"
    model.net.log.runs.clear()
    fit(model, monitor, data=NEW)
    assert monitor.report.since_adopted
    assert max(model.net.log.runs.values()) == 1


def estimated():
    """(an engine, a model that it has just estimated, the past, the accuracy before)."""
    past = TensorDataset(*(tensor.clone() for tensor in PAST.tensors))
    model = Counting()
    engine = PastAccuracy(past)
    engine.prepare(model)
    old = deepcopy(model)
    engine.estimate(step(model, NEW))
    model.log.runs.clear()
    return engine, model, past, old


def test_verify_goes_on_from_the_estimate():
    engine, model, past, old = estimated()
    report = engine.verify(model)
    assert model.log.runs.total() == 2000 + 128
    assert report.actual.delta == pytest.approx(accuracy(model, past) - accuracy(old, past), abs=1e-6)
    assert engine.verify(model) == report  # in other batches, it is still that model


@pytest.mark.parametrize("change", ["weights", "hook", "code", "labels", "inputs"])
def test_but_not_if_anything_has_changed_since(change, monkeypatch):
    engine, model, past, _ = estimated()
    if change == "weights":
        model.net[2].bias.data[3] -= 0.01
    elif change == "hook":  # it harms so few samples that a replay would miss it
        model.register_forward_hook(lambda _, inputs, logits: torch.where(inputs[0][:, :1] > 5, -logits, logits))
    elif change == "code":
        monkeypatch.setattr(model.net[1], "forward", nn.Hardtanh())
    else:
        past.tensors[change == "labels"][:20] = 0
    report = engine.verify(model)
    assert len(model.log.runs) >= 4000
    assert report.actual.after == pytest.approx(accuracy(model, past), abs=1e-3 if change == "hook" else 1e-6)


def test_a_full_pass_in_several_stretches(monkeypatch):
    monkeypatch.setattr("lightning_pastacc.core.passes.STRETCH", 700)
    engine, model, past, old = estimated()
    report = engine.verify(model)
    assert model.log.runs.total() == 2000 + 128
    assert (report.actual.before, report.actual.after) == pytest.approx((accuracy(old, past), accuracy(model, past)))
    assert engine.estimate(step(model, NEW)).ef


def test_wide_outputs_are_scored_batch_by_batch(monkeypatch):
    scored = []
    scores_of = reader.scores_of
    monkeypatch.setattr(reader, "scores_of", lambda z, *rest: scored.append(z.numel()) or scores_of(z, *rest))
    past = TensorDataset(torch.randn(3000, 8), torch.arange(3000))
    PastAccuracy(past, dirpath="state").prepare(nn.Linear(8, 10_000))
    assert max(scored) < 2 * 128 * 10_000
    assert folder_bytes() < 2 * 10**6


def test_a_pass_leaves_no_tensor_behind_for_each_batch(monkeypatch):
    """Each would split the block that a batch has freed, and the process would grow by that block."""
    monkeypatch.setattr(reader, "MAX_PENDING_BATCHES", 1)
    alive = []

    def predict(model, batch):
        if len(batch[1]) == 100 and batch[2][0] in (500, 3500):
            alive.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
        return model(batch[0]), batch[1]

    past = DataLoader(TensorDataset(*PAST.tensors, torch.arange(len(PAST))), 100)
    PastAccuracy(past, predict=predict).prepare(nn.Linear(8, CLASSES))
    early, late = alive
    assert late <= early


def test_adding_a_data_set_reads_no_others_classes():
    reads = Counter()

    class Named(TensorDataset):
        @property
        def class_to_idx(self):
            reads[self] += 1
            return {"cat": 0, "dog": 1}

    days = [Named(*blobs(10, seed).tensors) for seed in range(20)]
    engine = PastAccuracy(days[0])
    for day in days[1:]:
        engine.add_past(day)
    assert reads[days[0]] == reads[days[-1]] > 0


def folder_bytes():
    return sum(file.stat().st_size for file in Path("state").rglob("*.*"))


def with_frozen_body():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 1000), nn.Tanh(), nn.Linear(1000, 1000), nn.Tanh()).requires_grad_(False)
    return Model(step(nn.Sequential(body, nn.Linear(1000, 4)), blobs(300), steps=20), lr=0.01)


def test_a_frozen_tensor_is_held_and_written_once():
    model = with_frozen_body()
    inodes = set()
    for seed in range(4):
        monitor = PastAccuracyMonitor(blobs(), gate=Gate(1.0), dirpath="state")
        fit(model, monitor, seed=seed)
        (largest,) = (file for file in Path("state/objects").iterdir() if file.stat().st_size > 10**6)
        inodes.add((largest.stat().st_ino, largest.stat().st_mtime_ns))
    held = [version.weights for version in monitor.engine.ledger.state.versions.values() if version.weights]
    assert len(held) > len({id(each.tensors["net.0.2.weight"]) for each in held}) == len(inodes) == 1
    assert folder_bytes() < 2.2 * model.net[0][2].weight.nbytes  # its object, and the published file
    assert same(weights(load_adopted(with_frozen_body(), "state")), weights(model))


@pytest.mark.parametrize("piece", [copies.PIECE, 1000])
def test_a_frozen_tensor_that_is_written_to_is_seen_to_change(piece, monkeypatch):
    monkeypatch.setattr(copies, "PIECE", piece)
    model = with_frozen_body()
    before = weights(model)
    engine = PastAccuracy(DataLoader(blobs(), 200), gate=Gate(0.05, rollback=True))
    engine.prepare(model)
    model.net[0][2].weight.data[1:] *= -1
    report = engine.verify(model)
    assert (report.verdict, report.rolled_back) == ("reject", True)
    assert same(weights(model), before)


def test_stored_files_can_be_read_by_whoever_may_read_others():
    PastAccuracy(blobs(), gate=Gate(0.1), dirpath="state").prepare(network())
    Path("plain").touch()
    assert {file.stat().st_mode for file in Path("state").rglob("*.*")} == {Path("plain").stat().st_mode}
