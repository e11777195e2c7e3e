"""Fits whose model or data changed in ways that no weight shows. tests/promises combines such moves at random."""

from copy import deepcopy

import lightning.pytorch as pl
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import ConcatDataset, Subset

from lightning_pastacc import Gate, PastAccuracyMonitor, Probe, load_adopted
from lightning_pastacc.core.models.weights import Weights
from tests.kit import Items, Model, accuracy, blobs, fit, mislabelled, network, same, step, weights

PAST = blobs(3000)
BAD = mislabelled(blobs(100))
VERIFY_EVERY = pytest.mark.parametrize("verify_every", [0, 1, 3])


def night(past=PAST, **settings):
    settings = {"gate": Gate(0.03, rollback=True), "method": Probe(600, draws=100), **settings}
    return PastAccuracyMonitor(past, dirpath="state", **settings)


def published():
    return load_file("state/adopted.safetensors")


def change(old, new):
    return round(3000 * (accuracy(new, PAST) - accuracy(old, PAST))) / 3000


def swap_the_activation(model):
    model.net[1] = nn.Softplus(0.1)


def replace_the_head(model):
    model.net[2] = nn.Linear(16, 6)


def add_a_trained_adapter(model):
    model.net = step(get_peft_model(model.net, LoraConfig(r=2, target_modules=["0", "2"])), BAD, steps=20)


def add_a_hook(model):
    model.net.register_forward_pre_hook(lambda _, inputs: inputs[0] + 2)


@VERIFY_EVERY
@pytest.mark.parametrize("prepared_again", [False, True])
@pytest.mark.parametrize("rebuild", [swap_the_activation, replace_the_head, add_a_trained_adapter, add_a_hook])
def test_a_fit_from_a_rebuilt_model_is_judged_against_the_deployed_one(rebuild, prepared_again, verify_every):
    deployed = Model(lr=0.001)
    night().prepare(deployed)
    model = deepcopy(deployed)
    rebuild(model)
    if prepared_again:
        night().prepare(model)
    fit(model, monitor := night(verify_every=verify_every, gate=Gate(0.03)))
    assert monitor.report.verdict == "reject"
    assert monitor.report.change.covers(change(deployed, model))
    assert same(published(), weights(deployed))


@VERIFY_EVERY
def test_a_fit_that_wraps_the_model_in_an_adapter_can_be_adopted(verify_every):
    deployed = Model(lr=0.01)
    night().prepare(deployed)
    model = deepcopy(deployed)
    model.net = get_peft_model(model.net, LoraConfig(r=2, target_modules=["0"]))
    for _ in range(2):
        fit(model, monitor := night(verify_every=verify_every))
        assert monitor.report.verdict == "adopt"
        assert same(published(), weights(model))
    assert monitor.history[0].change.before == pytest.approx(accuracy(deployed, PAST))


class Grow(pl.Callback):
    def __init__(self, in_place):
        self.in_place = in_place

    def on_train_epoch_end(self, trainer, model):
        head = model.net[2] if self.in_place else deepcopy(model.net[2])
        head.weight.data = torch.cat([head.weight.data, torch.zeros(2, 16)])
        head.bias.data = torch.cat([head.bias.data, torch.full((2,), 20.0)])
        head.out_features = 6
        model.net[2] = head


@VERIFY_EVERY
@pytest.mark.parametrize("in_place", [False, True])
def test_a_head_that_grows_during_a_fit_is_taken_off_again(in_place, verify_every):
    model = Model()
    fit(model, Grow(in_place), monitor := night(verify_every=verify_every))
    assert (monitor.report.verdict, monitor.report.rolled_back) == ("reject", True)
    assert monitor.report.change.covers(-round(3000 * accuracy(Model(), PAST)) / 3000)
    assert same(weights(model), weights(Model()))


def test_new_classes_do_not_hide_forgetting():
    six = blobs(9000, classes=6)
    old, new = (Subset(six, rows.nonzero()[:, 0]) for rows in (six.tensors[1] < 4, six.tensors[1] >= 4))
    night({"old": old}).prepare(Model(network()))
    model = Model(network(classes=6))
    fit(model, monitor := night({"old": old, "new": ConcatDataset([new] * 3)}), data=new)
    report = monitor.report
    assert (report.verdict, list(report.actual.per_dataset), report.left_out) == ("reject", ["old"], 3 * len(new))


@pytest.mark.parametrize(
    "misread", [lambda logits: -logits, lambda logits: logits.roll(1, 1), lambda logits: 0 * logits]
)
def test_nonsense_is_not_evidence(misread):
    monitor = night(predict=lambda model, batch: (misread(model(batch[0])), batch[1]))
    fit(Model(lr=0.001), monitor)
    assert monitor.report.verdict == "undecided"
    assert "no better than chance" in monitor.report.reason
    assert same(published(), weights(Model()))


def test_a_first_fit_from_an_untrained_model_is_no_nonsense():
    model = Model(nn.Linear(8, 4))
    nn.init.zeros_(model.net.weight)
    fit(model, monitor := night(), data=blobs(300, 2))
    assert monitor.report.verdict == "adopt"


def test_prepare_adopts_a_later_model_only_when_told_to():
    deployed = Model()
    bad = step(Model(), BAD, steps=10)
    night().prepare(deployed)
    night().prepare(bad)
    assert same(published(), weights(deployed))
    night().prepare(bad, adopt=True)
    assert same(published(), weights(bad))
    assert same(weights(load_adopted(Model(network(5)), "state", previous=True)), weights(deployed))
    (report,) = night().history
    assert (report.verdict, report.actual.delta) == ("adopt", pytest.approx(change(deployed, bad)))
    assert "adopt=True" in report.reason


def test_a_checkpoint_is_judged_against_the_adopted_model_too():
    start = Model(step(nn.Linear(8, 4), blobs(5), steps=1))
    model = deepcopy(start)
    fit(model, monitor := night(verify_every=0), data=blobs(500, 2))
    start.net.bias.data += 0.001
    report = monitor.verify(deepcopy(start))
    assert (report.verdict, report.actual.delta) == ("reject", 0)
    assert report.since_adopted.delta == pytest.approx(change(model, start))
    assert same(published(), weights(model))


@pytest.mark.parametrize(
    ("values", "diverged"), [([6e4, 6e4], False), ([torch.inf, -torch.inf], True), ([1, torch.nan], True)]
)
def test_weights_diverge_by_their_values_and_not_by_their_sum(values, diverged):
    old, new = (Weights({"w": torch.tensor(each).half()}) for each in ([0, 0], values))
    assert new.diverged_from(old, ["w"]) == diverged


def test_a_buffer_that_holds_inf_is_no_divergence():
    class Tracking(Model):
        def training_step(self, batch):
            self.best[0] = 1
            return super().training_step(batch)

    model = Tracking(lr=0.001)
    model.register_buffer("best", torch.full((4,), torch.inf))
    fit(model, monitor := night())
    assert monitor.report.verdict == "adopt"


def test_a_due_pass_judges_an_update_whose_estimate_failed():
    failures = []

    def flaky(x):
        if failures:
            raise failures.pop()
        return x

    class Arm(pl.Callback):
        def on_train_epoch_end(self, *_):
            failures.append(OSError("one bad read"))

    model = Model(lr=0.001)
    monitor = night(Items(PAST, flaky), verify_every=2)
    fit(model, monitor)
    good = weights(model)
    model.lr = 0.2
    with pytest.warns(UserWarning, match="one bad read"):
        fit(model, Arm(), monitor, data=BAD)
    assert (monitor.report.verdict, monitor.report.rolled_back) == ("reject", True)
    assert same(weights(model), good)
    assert same(published(), good)
