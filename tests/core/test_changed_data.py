"""Digests tell changed data, which is nobody's loss, from a changed pipeline, which is part of the update."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import TensorDataset, default_collate

from lightning_pastacc import Gate, PastAccuracy, Probe
from lightning_pastacc.core.data.digests import batch_digests, item_digests
from tests.kit import Items, accuracy, blobs, network, updated

DATA = blobs(3000)
X, Y = DATA.tensors
OTHER_X, OTHER_Y = blobs(3000, 5).tensors
ONE_EDIT = Y.index_put((torch.tensor([1234]),), (Y[1234] + 1) % 4)

# By name: today's data, and how many of its samples are new.
EDITS = {
    "reordered": (TensorDataset(X.flip(0), Y.flip(0)), 0),
    "shorter": (TensorDataset(X[:-7], Y[:-7]), 0),
    "first rows dropped": (TensorDataset(X[7:], Y[7:]), 0),
    "one label": (TensorDataset(X, ONE_EDIT), 1),
    "three inputs": (TensorDataset(torch.cat([OTHER_X[:3], X[3:]]), Y), 3),
    "appended": (TensorDataset(torch.cat([X, OTHER_X[:500]]), torch.cat([Y, OTHER_Y[:500]])), 500),
    "prepended": (TensorDataset(torch.cat([OTHER_X[:500], X]), torch.cat([OTHER_Y[:500], Y])), 500),
    "swapped": (TensorDataset(OTHER_X, OTHER_Y), 3000),
}


def night(past, **settings):
    return PastAccuracy(past, dirpath="state", method=Probe(300, draws=50), **settings)


@pytest.mark.parametrize("edit", EDITS)
def test_changed_samples_are_measured_anew_under_the_old_model(edit):
    today, changed = EDITS[edit]
    old = network()
    new = updated(old)
    night(DATA).prepare(old)
    report = night(today).verify(new)
    truth = accuracy(old, today), accuracy(new, today)
    assert (report.actual.before, report.actual.after) == pytest.approx(truth, abs=1e-6)
    assert (report.changed_samples, report.left_out) == (changed, 0)


@pytest.mark.parametrize("edit", sorted(EDITS.keys() - {"swapped"}))
def test_they_are_left_out_where_the_old_model_cannot_run(edit):
    today, changed = EDITS[edit]
    net = network()
    night(DATA, gate=Gate(0)).prepare(lambda x: net(x))
    report = night(today, gate=Gate(0)).verify(lambda x: 2 * net(x))
    assert (report.verdict, report.actual.broken, report.actual.fixed) == ("adopt", 0, 0)
    assert (report.left_out, report.actual.size) == (changed, len(today) - changed)


def test_a_gate_cannot_vouch_for_a_model_when_every_sample_was_swapped():
    night(DATA, gate=Gate(0.5)).prepare(network())
    report = night(EDITS["swapped"][0], gate=Gate(0.5)).verify(updated(network()))
    assert report.verdict == "undecided"
    assert "adopt=True" in report.reason


@pytest.mark.parametrize("verb", ["estimate", "verify"])
@pytest.mark.parametrize("prepared_again", [False, True])
@pytest.mark.parametrize("transform", [lambda x: x + 1.5, lambda x: x.flip(-1)], ids=["shift", "channel order"])
def test_another_pipeline_is_part_of_the_update(verb, prepared_again, transform):
    model = network()
    night(Items(DATA), gate=Gate(0.01)).prepare(model)
    engine = night(Items(DATA, transform), gate=Gate(0.01))
    if prepared_again:
        engine.prepare(model)
    report = getattr(engine, verb)(model)
    truth = accuracy(model, TensorDataset(transform(X), Y)) - accuracy(model, DATA)
    assert report.verdict == "reject"
    assert (report.since_adopted or report.change).covers(round(3000 * truth) / 3000)
    assert report.changed_samples == 0


def test_a_list_that_grows_in_place_is_read_further():
    past = list(zip(X[:1000], Y[:1000]))
    engine = PastAccuracy(past)
    engine.prepare(network())
    past += zip(X[1000:], Y[1000:])
    actual = engine.verify(updated(network())).actual
    assert (actual.size, actual.before) == (3000, pytest.approx(accuracy(network(), DATA)))


def test_retiring_a_data_set_and_adding_it_again_forgives_nothing():
    net = network()
    engine = PastAccuracy({"a": DATA, "b": EDITS["swapped"][0]}, gate=Gate(0.01))
    engine.prepare(lambda x: net(x))
    engine.remove_past("a")
    engine.add_past(DATA, "renamed")
    report = engine.verify(lambda x: -net(x))
    assert report.actual.per_dataset["renamed"].before == pytest.approx(accuracy(net, DATA))


ITEMS = [
    lambda n: (torch.tensor([n, 1.0]), 0),
    lambda n: (torch.arange(200.0).index_fill(0, torch.tensor(150), n), 0),
    lambda n: (torch.tensor([1, n, 3], dtype=torch.uint8), 0),
    lambda n: (torch.ones(8) - 2 * (torch.tensor(n) >> torch.arange(8) & 1), 0),
    lambda n: {"input_ids": [1, n], "labels": 0},
    lambda n: (f"text {n}", 0),
    lambda n: (np.full(3, n), 0),
    lambda n: (Image.new("L", (2, 2), n), 0),
]


@given(st.lists(st.integers(0, 255), min_size=1, max_size=20), st.sampled_from(ITEMS))
def test_samples_share_a_digest_only_if_they_are_equal(numbers, item):
    items = [item(number) for number in numbers]
    digests = [item_digests(items)]
    if item is not ITEMS[-1]:  # images cannot be stacked
        digests.append(batch_digests(default_collate(items), len(items)))
    for found in digests:
        assert np.array_equal(np.equal.outer(found, found), np.equal.outer(numbers, numbers))
