"""The gate's chances of error add up to no more than it was given, and its samples go where they settle most."""

import numpy as np
import pytest
import torch
from scipy.optimize import bisect
from scipy.stats import norm

from benchmarks.coverage import estimates
from benchmarks.synthetic import past_of, trained, with_confident_broken
from lightning_pastacc import Gate, Probe
from lightning_pastacc.core.data.slices import Layout, Slices
from lightning_pastacc.core.sampling.totals import SIDES, Totals

SIZE = 10_000
LOOKS = range(1, 30)


def chance_of(verdict, gate, classes, place, look, comparisons=1):
    """How often a normal estimate gets this verdict, if one slice lies at its limit and the others are well within."""
    slices = Slices(classes, Layout({}))
    ones = np.ones(len(slices))

    def margin(z):
        delta = np.zeros(len(slices))
        delta[place] = -0.01 * SIZE + (z if verdict == "adopt" else -z)
        totals = Totals(slices, SIZE * ones, None, 0 * ones, delta, ones, 0 * SIDES * ones, SIZE * SIDES * ones)
        return (gate.judge(totals, None, look, comparisons).verdict == verdict) - 0.5

    return norm.sf(bisect(margin, 0, 10, xtol=1e-4))


@pytest.mark.parametrize("verdict", ["adopt", "reject"])
@pytest.mark.parametrize("confidence", [0.95, 0.8])
def test_all_the_looks_share_one_error_rate(verdict, confidence):
    spent = sum(chance_of(verdict, Gate(0.01, confidence=confidence), 2, 0, look) for look in LOOKS)
    assert 0.9 * (1 - confidence) < spent <= 1 - confidence


@pytest.mark.parametrize(("classes", "comparisons"), [(50, 1), (5, 3)])
def test_a_rejection_shares_it_among_the_slices_and_the_comparisons(classes, comparisons):
    gate = Gate(0.01, max_class_drop=0.01)
    one_slice = sum(chance_of("reject", gate, classes, 1, look, comparisons) for look in LOOKS)
    assert 0.045 < one_slice * (1 + classes) * comparisons <= 0.05


def test_each_larger_draw_is_a_further_look():
    looks = []

    class Watched(Gate):
        def judge(self, update, since_joining, look, comparisons=1):
            looks.append(look)
            return super().judge(update, since_joining, look, comparisons)

    labels = torch.arange(20_000) % 10
    past = past_of(labels, trained(labels), with_confident_broken(trained(labels), labels, 200))
    estimates(past, 1, gate=Watched(0.01), method=Probe(500))
    assert looks[:4] == [1, 2, 3, 4]


def test_a_small_class_at_its_limit_is_read_whole():
    labels = torch.cat([torch.full((900,), 9), torch.arange(99_100) % 9])
    before = trained(labels)
    past = past_of(labels, before, with_confident_broken(before, labels, 45, labels == 9))
    reports, exact = estimates(past, 5, gate=Gate(0.05, max_class_drop=0.05))
    assert exact.actual.per_class[9].delta == pytest.approx(-0.05)
    for report in reports:
        assert report.verdict == "adopt"
        assert report.samples <= 8000
