"""The default EF: over all that trains where that is cheap, else over the last layer, else none."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_pastacc import PastAccuracy, PastAccuracyMonitor, Probe
from lightning_pastacc.core.evaluation import features
from lightning_pastacc.core.evaluation.features import Head
from lightning_pastacc.core.methods.scope import affordable
from lightning_pastacc.experiments import models
from tests.core.test_ef import margins
from tests.kit import Model, blobs, fit, network, step

CLASSES = 30
PAST = blobs(4000, classes=CLASSES)


class Tokens(nn.Module):
    """Scores each of three tokens, and returns the scores of one that depends on the sample."""

    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 48)
        self.head = nn.Linear(16, CLASSES, bias=False)

    def forward(self, x):
        scores = self.head(self.body(x).view(-1, 3, 16).tanh())
        return scores[torch.arange(len(x)), x[:, :3].argmax(1)]


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.net = network(classes=CLASSES)
        self.head = self.net[2]
        self.function = function

    def forward(self, x):
        return self.function(self.net(x))


def with_moved_head(old):
    new = deepcopy(old)
    torch.manual_seed(1)
    for parameter in new.head.parameters():
        parameter.data += 1e-3 * torch.randn_like(parameter)
    return new


def smoothed_change(old, new, data, bandwidth_from=None):
    """For each class, the change of its smoothed accuracy."""
    before, rivals = margins(old, data)
    bandwidth = margins(old, bandwidth_from or data)[0].abs().quantile(0.1)
    was, now = (torch.special.ndtr(m.double() / bandwidth) for m in (before, margins(new, data, rivals)[0]))
    return np.bincount(data.tensors[1], now - was) / np.bincount(data.tensors[1])


def misfit(report, truth):
    return np.linalg.norm(list(report.ef.values()) - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Through(lambda z: z),
        lambda: Through(lambda z: z.log_softmax(1)),
        lambda: Through(lambda z: z / 0.3),
        lambda: step(Tokens(), PAST, steps=20),
    ],
)
def test_it_is_the_change_of_a_smoothed_accuracy_through_the_last_layer(build):
    old = build()
    new = with_moved_head(old)
    engine = PastAccuracy(PAST)
    engine.prepare(old)
    assert misfit(engine.estimate(new), smoothed_change(old, new, PAST)) < 0.03
    assert engine.report.ef_scope == "all"  # of what has moved


def test_a_single_probability():
    data = blobs(1000, classes=2)
    old = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid())
    new = deepcopy(old)
    new[0].weight.data += 1e-3
    engine = PastAccuracy(data)
    engine.prepare(old)

    def two_columns(model):
        layer = nn.Linear(8, 2)
        layer.load_state_dict({name: torch.cat([0 * t, t]) for name, t in model[0].state_dict().items()})
        return layer

    assert misfit(engine.estimate(new), smoothed_change(two_columns(old), two_columns(new), data)) < 0.03


def test_a_share_of_a_large_past_stands_for_all_of_it(monkeypatch):
    monkeypatch.setattr(features, "MAX_VALUES", 16 * 10_000)
    data = blobs(40_000, classes=CLASSES)
    old = Through(lambda z: z).eval()
    old.net[0].requires_grad_(False)
    new = with_moved_head(old)
    engine = PastAccuracy(data)
    engine.prepare(old)
    assert 0.03 < misfit(engine.estimate(new), smoothed_change(old, new, data)) < 0.2


def test_added_data_joins_it_in_another_process_at_its_own_cost():
    old = Model(Through(lambda z: z))
    old.head = old.net.head
    PastAccuracy(PAST, dirpath="state").prepare(old)
    more = blobs(1000, 7, classes=CLASSES)
    engine = PastAccuracy({"past": PAST, "more": more}, dirpath="state")
    old.evaluated = 0
    engine.prepare(old)
    assert old.evaluated <= 1000 + 160 + 40  # a replay, and the checks
    new = with_moved_head(old)
    both = TensorDataset(*map(torch.cat, zip(PAST.tensors, more.tensors)))
    assert misfit(engine.estimate(new), smoothed_change(old, new, both, bandwidth_from=PAST)) < 0.03


def test_the_report_says_what_ef_covers():
    def report(method):
        monitor = PastAccuracyMonitor(PAST, method=method)
        fit(Model(network(classes=CLASSES)), monitor, data=blobs(40, classes=CLASSES))
        return monitor.report

    assert report("probe").ef_scope == "last layer"
    assert "EF covers the last layer only" in str(report("probe"))
    assert report(Probe(draws=100)).ef_scope == report("boundary").ef_scope == "all"


@pytest.mark.parametrize("why", ["not the logits", "frozen"])
def test_without_such_a_layer_it_says_why_there_is_no_ef(why):
    old = Through(lambda z: z.roll(1, 1) if why == "not the logits" else z)
    old.head.requires_grad_(why != "frozen")
    engine = PastAccuracy(PAST)
    engine.prepare(old)
    report = engine.estimate(step(deepcopy(old), PAST))
    assert (report.ef, report.ef_scope) == ({}, "")
    assert "Probe(draws=2000) takes it anyway" in report.reason
    assert report.estimated


@pytest.mark.parametrize(
    ("build", "shape"), [(models.mlp, (1, 8, 8)), (models.mlp, (1, 28, 28)), (models.cnn, (1, 28, 28))]
)
@pytest.mark.parametrize("samples", [300, 6000, 10**6])
def test_the_papers_models_get_all_that_trains(build, shape, samples):
    sizes = {name: p.numel() for name, p in build(shape, 10).named_parameters()}
    assert affordable(sizes, sum(sizes.values()), 10, samples, None).whole


@pytest.mark.parametrize(
    ("trained", "frozen", "classes", "samples", "whole"),
    [
        (11 * 10**6, 0, 10, 10**6, False),  # too large to hold
        (10**4, 0, 100, 4000, False),  # too few draws for each class
        (10**4, 0, 100, 10**5, True),
        (10**5, 10**8, 2, 4000, False),  # the least number of draws would be too much of a pass
        (10**5, 10**8, 2, 10**4, True),
    ],
)
def test_the_rule_rests_on_sizes(trained, frozen, classes, samples, whole):
    head = Head(nn.Linear(1, 1), ("head.weight",))
    scope = affordable({"body.weight": trained, "head.weight": 1}, trained + frozen, classes, samples, head)
    assert (scope.whole, scope.head) == (whole, None if whole else head)
