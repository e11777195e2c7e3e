"""Verifying less often, rolling back, watching during training, and resuming."""

from copy import deepcopy

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

from benchmarks.synthetic import Blend, past_of, trained, with_confident_broken
from lightning_pastacc import Gate, PastAccuracyMonitor, Probe
from lightning_pastacc.reporting.forgetting import forgetting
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
    assert all(report.actual is None and report.samples <= 400 for report in history)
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


def adopted():
    model = Model()
    model.load_state_dict(load_file("state/adopted.safetensors"))
    return model


@pytest.mark.parametrize("verify_every", [0, 1, 2])
def test_carrying_on_from_rejected_weights_does_not_get_them_adopted(verify_every):
    model, monitor = Model(), PastAccuracyMonitor(PAST, gate=Gate(0.02), dirpath="state", verify_every=verify_every)
    fit(model, monitor, data=BAD)
    for _ in range(2):
        model.lr, before = 1e-4, accuracy(model, PAST)
        fit(model, monitor)
        assert monitor.report.change.covers(round(3000 * (accuracy(model, PAST) - before)) / 3000)
    assert "from the weights last adopted" in monitor.report.reason
    assert same(weights(adopted()), weights(Model()))
    model.lr = 0.1
    fit(model, monitor, data=blobs(1000, 5), max_epochs=2)
    assert [report.verdict for report in monitor.history] == ["reject"] * 3 + ["adopt"]
    assert same(weights(adopted()), weights(model))


def test_a_checkpoint_written_on_an_exception_has_the_true_start():
    with pytest.raises(SystemExit):
        fit(
            Model(), PastAccuracyMonitor(PAST), CtrlC(), OnExceptionCheckpoint("."), data=BAD, enable_checkpointing=True
        )
    fit(Model(), monitor := PastAccuracyMonitor(PAST), data=BAD, ckpt_path="on_exception.ckpt")
    assert monitor.report.actual.before == pytest.approx(accuracy(Model(), PAST))


def test_data_added_before_a_later_verify_does_not_vote():
    model, monitor = Model(), PastAccuracyMonitor(PAST, gate=Gate(0.02), verify_every=0)
    fit(model, monitor, data=BAD)
    monitor.add_past(mislabelled(blobs(4000, 8)))
    report = monitor.verify(model)
    assert (report.verdict, report.actual.size) == ("reject", 3000)


@pytest.mark.parametrize("verify_every", [0, 1, 3])
def test_forgetting_counts_from_when_a_data_set_joined(verify_every):
    model, monitor = Model(), PastAccuracyMonitor(PAST, verify_every=verify_every, method=Probe(10_000))
    fit(model, monitor, data=BAD)
    monitor.add_past(late := mislabelled(blobs(300, 8)), "late")
    joined = accuracy(model, late)
    for seed in range(2):
        fit(model, monitor, seed=seed)
    assert forgetting(monitor.history).transfer["late"] == pytest.approx(accuracy(model, late) - joined, abs=1e-6)


def test_verifying_older_weights_leaves_later_updates_standing():
    model, models = Model(), []
    monitor = PastAccuracyMonitor(PAST, gate=Gate(0.2), verify_every=0, dirpath="state")
    for seed in range(3):
        fit(model, monitor, seed=seed)
        models.append(deepcopy(model))
    for update, earlier in enumerate(models, 1):
        report = monitor.verify(earlier)
        assert (report.update, report.actual.after) == (update, pytest.approx(accuracy(earlier, PAST)))
        assert same(weights(adopted()), weights(model))


def test_verify_inside_on_estimate():
    model = Model()
    monitor = PastAccuracyMonitor(PAST, verify_every=0, on_estimate=lambda _: monitor.verify(model))
    fit(model, monitor)
    assert [(r.estimated is None, r.actual is None) for r in monitor.history] == [(False, False)]


def test_a_resume_with_nothing_left_to_train_says_that_the_verdict_is_missing():
    class Crash(pl.Callback):
        def on_train_end(self, *_):
            raise MemoryError

    saver, model = ModelCheckpoint("checkpoints", "latest"), Model()
    with pytest.raises(MemoryError):
        fit(Model(), PastAccuracyMonitor(PAST, dirpath="state"), Crash(), saver, data=BAD, enable_checkpointing=True)
    monitor = PastAccuracyMonitor(PAST, dirpath="state", gate=Gate(0.02))
    with pytest.warns(UserWarning, match=r"Call monitor.verify\(model\)"):
        fit(model, monitor, data=BAD, ckpt_path=saver.best_model_path)
    assert monitor.verify(model).verdict == "reject"
