"""What each release stored opens whole, and carries on. tests/stored/write.py made the samples."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
from safetensors.torch import load_file

from lightning_pastacc import PastAccuracy, PastAccuracyMonitor, Probe, Report, load_adopted
from lightning_pastacc.core.history import store
from lightning_pastacc.reporting.page import render
from lightning_pastacc.reporting.runs import find_runs
from tests.kit import ROOT, Model, accuracy, baseline, blobs, fit, network, same, updated, weights
from tests.stored.write import BAD, FOLDERS, GATE, GOOD, PAST, TOLERANCE, with_frozen_body

STORED = ROOT / "tests/stored"
FORMATS = pytest.mark.parametrize("format", range(1, store.FORMAT + 1))


def opened(format, name, **changes):
    """(a monitor on a copy of the folder, the model as its last fit left it)."""
    shutil.copytree(STORED / f"format_{format}" / name, "state", dirs_exist_ok=True)
    model = Model(network(norm=True))
    model.load_state_dict(load_file("state/model.safetensors"))
    return PastAccuracyMonitor(PAST, dirpath="state", **FOLDERS[name][0] | changes), model


def stored_reports():
    return [Report.from_dict(fields) for fields in json.loads(Path("state/reports.json").read_text())]


def on_the_past(model):
    return sum(accuracy(model, part) * len(part) for part in PAST.values()) / 1000


def test_each_format_has_samples():
    assert {folder.name for folder in STORED.glob("format_*")} == {f"format_{n + 1}" for n in range(store.FORMAT)}


@FORMATS
@pytest.mark.parametrize("name", FOLDERS)
def test_reading_changes_nothing(format, name):
    monitor, _ = opened(format, name)
    assert monitor.history == stored_reports()
    assert find_runs(Path("state"))["."].reports == stored_reports()
    assert Path("state/state.json").read_bytes() == (STORED / f"format_{format}/{name}/state.json").read_bytes()


@FORMATS
@pytest.mark.parametrize("name", ["probe", "boundary", "gradsum"])
def test_the_next_fit_needs_no_pass_before_training(format, name):
    monitor, model = opened(format, name)
    before = on_the_past(model)
    passes = []
    monitor.on_estimate = lambda report: passes.append(model.evaluated - report.samples)
    fit(model, monitor, data=GOOD)
    *earlier, report = PastAccuracy(PAST, dirpath="state").history
    assert earlier == stored_reports()
    assert passes[0] <= 256 + 100  # a replay, and the checks
    assert (report.actual.before, report.actual.after) == pytest.approx((before, on_the_past(model)))
    assert report.joined == pytest.approx(earlier[0].joined)
    assert report.ef
    assert report.estimated
    assert name == "probe" or len(monitor.regression.x) == 4
    assert json.loads(Path("state/state.json").read_text())["format"] == store.FORMAT


@FORMATS
def test_a_waiting_update_is_completed(format):
    monitor, model = opened(format, "unverified")
    report = monitor.verify(model)
    assert (report.update, report.verdict, report.estimated) == (1, "adopt", stored_reports()[0].estimated)
    assert report.actual.delta == pytest.approx(on_the_past(model) - on_the_past(network(norm=True)), abs=1e-6)
    assert same(load_file("state/adopted.safetensors"), weights(model))


@FORMATS
def test_the_third_update_gets_its_pass(format):
    monitor, model = opened(format, "every_third", method=Probe(900, draws=50))
    fit(model, monitor, data=GOOD)
    assert (monitor.report.verdict, monitor.report.cumulative_updates) == ("adopt", (1, 2, 3))
    truth = on_the_past(model) - on_the_past(network(norm=True))
    assert monitor.report.cumulative.delta == pytest.approx(truth, abs=1e-6)


@pytest.mark.parametrize("format", range(2, store.FORMAT + 1))
def test_updates_with_a_tolerance_go_on(format):
    shutil.copytree(STORED / f"format_{format}/tolerance", "state")
    model = with_frozen_body()
    model.load_state_dict(load_file("state/model.safetensors"))
    before = on_the_past(model)
    monitor = PastAccuracyMonitor(PAST, dirpath="state", **TOLERANCE)
    fit(model, monitor, data=BAD)
    assert monitor.report.estimated.delta == pytest.approx(on_the_past(model) - before, abs=0.002)
    assert model.evaluated <= monitor.report.samples + 2 * 128 + 10 <= 1000 + 2 * 128 + 10  # no more than replays
    assert (monitor.report.update, len(monitor.report.ef)) == (3, 4)


@FORMATS
def test_a_loss_is_not_forgiven_by_an_upgrade(format):
    monitor, model = opened(format, "never_adopted")
    adopted = load_adopted(Model(network(norm=True)), "state")
    assert same(weights(adopted), load_file("state/adopted.safetensors"))
    model.lr = 0
    fit(model, monitor, data=BAD)
    assert monitor.report.verdict == "reject"
    assert monitor.report.since_adopted.delta == pytest.approx(on_the_past(model) - on_the_past(adopted), abs=1e-6)
    assert same(weights(adopted), load_file("state/adopted.safetensors"))


@FORMATS
def test_edited_code_is_not_forgiven_by_an_upgrade(format):
    monitor, model = opened(format, "probe")
    before = on_the_past(model)
    model.net.register_forward_hook(lambda _, __, logits: logits.roll(1, 1))
    report = monitor.verify(model)
    assert (report.verdict, report.actual.before) == ("reject", pytest.approx(before))


@FORMATS
@pytest.mark.parametrize("dirpath", ["state", None])
def test_an_interrupted_fit_resumes_from_its_checkpoint(format, dirpath):
    shutil.copytree(STORED / f"format_{format}/interrupted", "state")
    model = Model(network(norm=True))
    monitor = PastAccuracyMonitor(PAST, dirpath=dirpath, gate=GATE)
    fit(model, monitor, data=BAD, max_epochs=2, ckpt_path="state/epoch.ckpt")
    (report,) = monitor.history
    assert (report.update, report.verdict) == (1, "reject")
    assert report.actual.before == pytest.approx(on_the_past(network(norm=True)))


@FORMATS
def test_a_run_still_makes_a_page(format):
    runs = find_runs(STORED / f"format_{format}/run")
    assert str(runs["."].reports[0].actual) in render(runs)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_crash_during_the_migration_loses_nothing(name, monkeypatch):
    write = store.write_atomically
    for survive in count():
        monitor, model = opened(1, name)
        files = {path: path.read_bytes() for path in Path("state").rglob("*.*")}
        writes = count()

        def dying(path, content, writes=writes, survive=survive, **options):
            if next(writes) == survive:
                raise KeyboardInterrupt
            write(path, content, **options)

        monkeypatch.setattr(store, "write_atomically", dying)
        try:
            monitor.prepare(model)
            break
        except KeyboardInterrupt:
            assert all(path.read_bytes() == content for path, content in files.items())
            assert PastAccuracy(PAST, dirpath="state").history == stored_reports()
    assert survive > 0
    migrated = PastAccuracy(PAST, dirpath="state").history
    assert [report.estimated for report in migrated] == [report.estimated for report in stored_reports()]


def test_a_sketched_gradsum_of_format_1():
    """The folder was written by three verified updates of `gradsum`, with a gate."""
    shutil.copytree(STORED / "format_1/sketched", "state")
    engine = PastAccuracy({"a": blobs(100), "b": blobs(50, 7)}, dirpath="state", method="gradsum")
    assert [report.update for report in engine.history] == [1, 2, 3]
    assert engine.regression.x.shape == (3, 4)
    model = network()
    model.load_state_dict(baseline(engine).weights.tensors)
    assert engine.history[-1].actual.per_dataset["a"].after == pytest.approx(accuracy(model, blobs(100)))
    assert engine.verify(updated(model)).update == 4
