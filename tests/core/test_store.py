import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_pastacc import Gate, PastAccuracy, Probe
from lightning_pastacc.core import store
from lightning_pastacc.core.store import StoreError
from tests.kit import ROOT, Items, Model, accuracy, blobs, network, updated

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
    assert model.evaluated == 256


def test_added_data_costs_its_own_size(model):
    engine = opened({"past": DATA, "march": blobs(500, 7)})
    engine.prepare(model)
    assert model.evaluated <= 256 + 500 + 100 + 34
    new = updated(model)
    for name, part in (("past", DATA), ("march", blobs(500, 7))):
        delta = engine.verify(new).actual.per_dataset[name].delta
        assert delta == pytest.approx(accuracy(new, part) - accuracy(model, part), abs=1e-6)


X, Y = DATA.tensors
ONE_EDIT = Y.index_put((torch.tensor([1234]),), (Y[1234] + 1) % 4)


@pytest.mark.parametrize(
    "today",
    [(X * 1.05, Y), (X.flip(0), Y.flip(0)), (X, ONE_EDIT), (X[:-7], Y[:-7]), blobs(3000, 5).tensors],
    ids=["preprocessing", "reordered", "one label", "shorter", "swapped"],
)
def test_other_data_gives_the_true_change(model, today):
    today, new = TensorDataset(*today), updated(model)
    actual = opened(today).verify(new).actual
    assert (actual.before, actual.after) == pytest.approx((accuracy(model, today), accuracy(new, today)), abs=1e-6)


def test_another_precision_is_measured_again(model):
    with torch.autocast("cpu", torch.bfloat16):
        estimated = opened(method=Probe(3000)).estimate(model).estimated
    assert estimated.broken == estimated.fixed == 0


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
    Path("state/state.json").write_text(json.dumps({"format": 2}))
    before = contents()
    with pytest.raises(StoreError, match="Upgrade"):
        opened().prepare(model)
    assert contents() == before


def test_a_crash_at_any_write_leaves_a_whole_history(model, monkeypatch):
    write, new = store.write_atomically, updated(model)
    for survive in range(20):
        budget = iter(range(survive))

        def dying(path, content, budget=budget):
            if next(budget, None) is None:
                raise KeyboardInterrupt
            write(path, content)

        monkeypatch.setattr(store, "write_atomically", dying)
        try:
            opened(gate=Gate(1.0)).verify(new)
            break
        except KeyboardInterrupt:
            assert opened().history == []
    assert survive > 3
    assert opened().history[0].actual.before == pytest.approx(accuracy(model, DATA))


def test_format_1_still_opens():
    """The folder was written by three verified updates of `gradsum`, with a gate, and a sketched GradSum."""
    shutil.copytree(ROOT / "tests/stored/format_1", "state")
    engine, model = opened({"a": blobs(100), "b": blobs(50, 7)}, method="gradsum"), network()
    assert [report.update for report in engine.history] == [1, 2, 3]
    assert engine.regression.x.shape == (3, 4)
    model.load_state_dict(engine.ledger.state.baseline.weights.tensors)
    assert engine.history[-1].actual.per_dataset["a"].after == pytest.approx(accuracy(model, blobs(100)))
    assert engine.verify(updated(model)).update == 4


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
