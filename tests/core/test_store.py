import json
import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file
from torch.utils.data import DataLoader, default_collate

from lightning_pastacc import Gate, PastAccuracy, PastAccuracyMonitor, Probe, load_adopted
from lightning_pastacc.core.data.sources import Source
from lightning_pastacc.core.history import store
from lightning_pastacc.core.history.store import StoreError
from tests.kit import Items, Model, accuracy, blobs, fit, network, same, updated, weights

DATA = blobs(3000)


def opened(past=DATA, **settings):
    return PastAccuracy(past, dirpath="state", **{"method": Probe(200, draws=100), **settings})


def contents():
    return {path: path.read_bytes() for path in Path("state").rglob("*.*")}


@pytest.fixture
def model():
    model = Model()
    opened().prepare(model)
    model.evaluated = 0
    return model


def test_a_prepared_baseline_needs_only_a_replay(model):
    opened().prepare(model)
    assert model.evaluated == 128


def test_added_data_costs_its_own_size(model):
    engine = opened({"past": DATA, "march": blobs(500, 7)})
    engine.prepare(model)
    assert model.evaluated <= 256 + 500 + 100 + 36
    new = updated(model)
    for name, part in (("past", DATA), ("march", blobs(500, 7))):
        delta = engine.verify(new).actual.per_dataset[name].delta
        assert delta == pytest.approx(accuracy(new, part) - accuracy(model, part), abs=1e-6)


def test_an_omitted_data_set_is_named_until_it_is_retired(model):
    opened({"past": DATA, "march": blobs(50, 7)}).prepare(model)
    with pytest.raises(ValueError, match=r"remove_past\('march'\)"):
        opened().prepare(model)
    opened().remove_past("march")
    assert opened().verify(updated(model)).actual.size == 3000
    with pytest.raises(KeyError, match="april"):
        opened().remove_past("april")


def test_adding_the_same_data_twice_changes_nothing():
    engine = opened()
    engine.add_past(DATA)
    for _ in range(2):
        engine.add_past(Items(blobs(50, 7)), "march")
    engine.add_past(Items(blobs(50, 7)))
    assert engine.past.sizes == {"past": 3000, "march": 50}
    with pytest.raises(ValueError, match="other data named 'march'"):
        engine.add_past(blobs(50, 8), "march")


def test_naming_many_data_sets_compares_only_those_that_start_alike(monkeypatch):
    compared = []
    same_as = Source.same_as
    monkeypatch.setattr(Source, "same_as", lambda a, b: compared.append(1) or same_as(a, b))
    past = {f"day {day}": blobs(5, day) for day in range(300)}
    engine = opened(past | {"again": Items(blobs(5, 7))})
    assert (list(engine.past.sizes), len(compared)) == (list(past), 1)


def test_a_second_writer_is_refused(model):
    with opened().open(model), pytest.raises(StoreError, match="Another update"):
        opened().verify(model)


def test_an_engine_sees_what_another_stored(model):
    first = opened()
    first.prepare(model)
    second = updated(model)
    opened().verify(second)
    assert first.verify(updated(second, 2)).update == 2
    assert first.report.actual.before == pytest.approx(accuracy(second, DATA))


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_any_damaged_file_is_named_and_left_alone(model, damage):
    opened().verify(updated(model))
    for path, whole in contents().items():
        flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
        path.unlink() if damage == "delete" else path.write_bytes(whole[:-9] if damage == "truncate" else flipped)
        before = contents()
        with pytest.raises(StoreError, match=path.name):
            opened().prepare(model)
        assert contents() == before
        path.write_bytes(whole)


def test_a_newer_format_is_left_alone(model):
    Path("state/state.json").write_text(json.dumps({"format": 3}))
    before = contents()
    with pytest.raises(StoreError, match="Upgrade"):
        opened().prepare(model)
    assert contents() == before


def test_a_crash_at_any_write_leaves_a_whole_history(model, monkeypatch):
    write, new = store.write_atomically, updated(model)
    for survive in range(20):
        budget = iter(range(survive))

        def dying(path, content, budget=budget, **options):
            if next(budget, None) is None:
                raise KeyboardInterrupt
            write(path, content, **options)

        monkeypatch.setattr(store, "write_atomically", dying)
        try:
            opened(gate=Gate(1.0)).verify(new)
            break
        except KeyboardInterrupt:
            assert opened().history == []
    assert survive > 3
    assert opened().history[0].actual.before == pytest.approx(accuracy(model, DATA))


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_the_adopted_file_is_repaired(model, damage):
    engine = opened(gate=Gate(0.01))
    engine.prepare(model)
    file = Path("state/adopted.safetensors")
    whole = file.read_bytes()
    for repairer in (engine, opened()):
        flipped = whole[:-1] + bytes([whole[-1] ^ 64])
        file.unlink() if damage == "delete" else file.write_bytes(whole[:-9] if damage == "truncate" else flipped)
        assert same(weights(load_adopted(Model(network(seed=5)), "state")), weights(model))
        repairer.estimate(model)
        assert file.read_bytes() == whole


def test_weights_are_published_with_the_history_or_after_it(model, monkeypatch):
    opened(gate=Gate(1.0)).prepare(model)
    new = updated(model)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(store, "rename", Mock(side_effect=KeyboardInterrupt))
        opened(gate=Gate(1.0)).verify(new)
    assert same(load_file("state/adopted.safetensors"), weights(model))
    assert [report.verdict for report in opened().history] == ["adopt"]
    opened().estimate(model)
    assert same(load_file("state/adopted.safetensors"), weights(new))


@pytest.mark.parametrize("read", [lambda: opened().history, lambda: store.Store(Path("state")).reports()])
def test_a_reader_never_takes_a_commit_for_damage(model, monkeypatch, read):
    writer = PastAccuracyMonitor(DATA, dirpath="state", verify_every=0)
    fit(model, writer)
    read_bytes = Path.read_bytes

    def read_then_commit(path):
        monkeypatch.setattr(Path, "read_bytes", read_bytes)
        content = read_bytes(path)
        writer.verify(model)  # it replaces the report, and deletes the old one
        return content

    monkeypatch.setattr(Path, "read_bytes", read_then_commit)
    assert read()[0].actual is not None


def test_files_and_their_folders_are_synced(model, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    PastAccuracy(DATA, dirpath="new/state", gate=Gate(0.01)).prepare(model)
    written = [Path(), Path("new"), *(path for path in Path("new").rglob("*") if path.name != "lock")]
    assert {path.stat().st_ino for path in written} <= synced


def test_the_folder_does_not_grow_with_the_models_that_it_has_seen(model):
    for seed in range(6):
        opened(gate=Gate(1.0)).verify(updated(model, seed))
    stored = [load_file(path) for path in Path("state/objects").glob("*.safetensors")]
    assert sum("net.0.weight" in tensors for tensors in stored) == 2  # the adopted, and those before
    assert sum("margins" in tensors for tensors in stored) == 1


def test_the_same_samples_collated_otherwise_are_another_data_set():
    def dim(items):
        x, y = default_collate(items)
        return x / 2, y

    loaders = {
        "plain": DataLoader(DATA),
        "dim": DataLoader(DATA, collate_fn=dim),
        "again": DataLoader(DATA, collate_fn=lambda items: dim(items)),
    }
    assert list(opened(loaders).past.sizes) == ["plain", "dim"]
