"""Verifying less often, rolling back, watching during training, and resuming."""

from copy import deepcopy

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

from benchmarks.synthetic import Blend, past_of, trained, with_confident_broken
from lightning_pastacc import Gate, PastAccuracyMonitor, Probe
from tests.kit import ROOT, Model, accuracy, blobs, fit, mislabelled, network, python, same, weights

PAST, BAD = blobs(3000), mislabelled(blobs(100))


def test_every_third_update_is_verified():
    model, logger = Model(network(norm=True)), CSVLogger("csv", "", "")
    accuracies = [accuracy(model, PAST)]
    for seed in range(6):
        model.evaluated = 0
        monitor = PastAccuracyMonitor(PAST, method=Probe(400, draws=50), verify_every=3, dirpath="state")
        fit(model, monitor, seed=seed, logger=logger)
        assert (model.evaluated > 3000) == (seed in (0, 2, 5))
        accuracies.append(accuracy(model, PAST))
    history = monitor.history
    assert all(report.actual is None and report.samples == 400 for report in history)
    assert all(r.estimated.covers(b - a) for r, a, b in zip(history, accuracies, accuracies[1:]))
    assert [report.cumulative_updates for report in history] == [(), (), (1, 2, 3), (), (), (4, 5, 6)]
    logged = pd.read_csv("csv/metrics.csv").dropna(subset="pastacc/cumulative_actual_delta").iloc[-1]
    assert logged["pastacc/cumulative_actual_delta"] == pytest.approx(accuracies[6] - accuracies[3], abs=1e-6)
    assert logged["pastacc/cumulative_estimated_delta"] == pytest.approx(sum(r.estimated.delta for r in history[3:]))


def test_a_later_verify_completes_the_report():
    model = Model()
    before = accuracy(model, PAST)
    fit(model, first := PastAccuracyMonitor(PAST, verify_every=0, dirpath="state"))
    assert first.report.actual is None
    later = PastAccuracyMonitor(PAST, dirpath="state")
    report = later.verify(model)
    assert (report.update, report.estimated) == (1, first.report.estimated)
    assert report.actual.delta == pytest.approx(accuracy(model, PAST) - before, abs=1e-6)
    assert later.verify(model) == report
    assert later.history == [report]


def test_weights_only_methods_need_every_update_verified():
    with pytest.raises(ValueError, match="every update verified"):
        PastAccuracyMonitor(PAST, method="gradsum", verify_every=5)


@pytest.mark.parametrize("verify_every", [0, 1, 2])
@pytest.mark.parametrize("rollback", [True, False])
def test_the_adopted_file_never_holds_a_rejected_model(verify_every, rollback):
    model = Model(network(norm=True))
    monitor = PastAccuracyMonitor(PAST, gate=Gate(0.1, rollback=rollback), dirpath="state", verify_every=verify_every)
    fit(model, monitor)
    good, saver = weights(model), ModelCheckpoint("checkpoints")
    with pytest.warns(UserWarning, match="ModelCheckpoint's files hold the rejected weights"):
        fit(model, monitor, saver, data=BAD, enable_checkpointing=True)
    assert [(r.verdict, r.rolled_back) for r in monitor.history] == [("adopt", False), ("reject", rollback)]
    assert same(weights(model), good) == rollback
    assert same(load_file("state/adopted.safetensors"), good)
    assert (
        monitor.estimate(Model.load_from_checkpoint(saver.best_model_path, net=network(norm=True))).verdict == "reject"
    )


@pytest.mark.parametrize("verify_every", [0, 1])
def test_the_exact_result_overrules_the_estimate(verify_every):
    labels = torch.arange(5000) % 10
    past = past_of(labels, trained(labels), with_confident_broken(trained(labels), labels, 51))

    class Switch(Model):
        def training_step(self, batch):
            self.net.version.fill_(1)
            return 0 * self.net.bias

    for seed in range(40):  # a gate this lax errs now and then
        gate, model, tentative = Gate(0.01, confidence=0.5, rollback=True), Switch(Blend()), []
        monitor = PastAccuracyMonitor(
            past,
            method=Probe(200),
            gate=gate,
            seed=seed,
            dirpath=str(seed),
            verify_every=verify_every,
            on_estimate=tentative.append,
        )
        fit(model, monitor)
        if tentative[0].verdict == "adopt":
            break
    assert tentative[0].verdict == "adopt"
    if not verify_every:
        monitor.verify(model)
    assert [(r.verdict, r.final, r.rolled_back) for r in monitor.history] == [("reject", True, True)]
    assert model.net.version == load_file(f"{seed}/adopted.safetensors")["net.version"] == 0


def test_the_live_curve_stops_training_and_picks_a_checkpoint():
    model, monitor = Model(lr=0.03), PastAccuracyMonitor(PAST, method=Probe(3000), every_n_train_steps=4)
    before = accuracy(model, PAST)
    stopper = EarlyStopping("pastacc/live_delta", mode="max", patience=99, divergence_threshold=-0.1)
    saver = ModelCheckpoint("checkpoints", monitor="pastacc/live_delta", mode="max")
    made = fit(
        model,
        stopper,
        saver,
        monitor,
        data=BAD,
        max_epochs=50,
        enable_checkpointing=True,
        logger=CSVLogger("csv", "", ""),
    )
    assert made.current_epoch < 50
    best = Model.load_from_checkpoint(saver.best_model_path)
    assert saver.best_model_score.item() == pytest.approx(accuracy(best, PAST) - before, abs=1e-6)
    curve = pd.read_csv("csv/metrics.csv").dropna(subset="pastacc/live_delta")
    assert list(curve.step) == list(range(4, made.global_step + 1, 4))


class CtrlC(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 6:
            raise KeyboardInterrupt


@pytest.mark.parametrize("dirpath", [None, "state"])
def test_a_resumed_fit_reports_from_the_true_start_and_a_finished_one_does_not(dirpath):
    def day(*callbacks, **settings):
        model, monitor = Model(network(norm=True)), PastAccuracyMonitor(PAST, dirpath=dirpath)
        saver = ModelCheckpoint("checkpoints", "latest", enable_version_counter=False)
        fit(model, monitor, saver, *callbacks, enable_checkpointing=True, **settings)
        return model, monitor.report

    with pytest.raises(SystemExit):
        day(CtrlC(), max_epochs=3)
    model, report = day(max_epochs=3, ckpt_path="checkpoints/latest.ckpt")
    assert report.update == 1
    assert report.actual.before == pytest.approx(accuracy(network(norm=True), PAST))
    assert report.actual.after == pytest.approx(accuracy(model, PAST))
    yesterday = deepcopy(model)
    _, report = day(max_epochs=5, ckpt_path="checkpoints/latest.ckpt")
    assert report.update == 2
    assert report.actual.before == pytest.approx(accuracy(yesterday, PAST))


def test_an_early_checkpoint_of_a_finished_update_starts_a_new_one():
    monitor = PastAccuracyMonitor(PAST)
    fit(
        Model(),
        monitor,
        ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1),
        max_epochs=3,
        enable_checkpointing=True,
    )
    fit(Model(), monitor, max_epochs=3, ckpt_path="checkpoints/epoch=0.ckpt")
    assert monitor.report.actual.before == pytest.approx(
        accuracy(Model.load_from_checkpoint("checkpoints/epoch=0.ckpt"), PAST)
    )


def test_signals_leave_a_whole_history():
    assert python(ROOT / "tests/plugin/signalled.py").stdout.split() == ["whole"] * 4
