from statistics import NormalDist
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.coverage import estimates
from benchmarks.synthetic import Blend, hard_cases, noise, nudged, past_of, trained
from lightning_pastacc import PastAccuracy, Probe
from lightning_pastacc.core.data.slices import Layout, Slices
from lightning_pastacc.core.sampling import strata
from lightning_pastacc.core.sampling.design import allocate, skipping, systematic
from lightning_pastacc.core.sampling.totals import Totals
from tests.kit import accuracy, blobs, network, updated

CASES = hard_cases(10_000)


def true_delta(labels, before, after):
    return ((after.argmax(1) == labels).double() - (before.argmax(1) == labels).double()).mean().item()


@pytest.mark.parametrize("case", CASES)
def test_unbiased_and_covering(case):
    draws = 150
    reports, exact = estimates(past_of(*CASES[case]), draws, method=Probe(500))
    truth, deltas = true_delta(*CASES[case]), np.array([report.estimated.delta for report in reports])
    assert exact.actual.delta == pytest.approx(truth)
    assert abs(deltas.mean() - truth) <= 4 * deltas.std() / np.sqrt(draws) + 1e-9
    least = binom.ppf(0.001, draws, 0.95)
    assert sum(report.estimated.covers(truth) for report in reports) >= least
    for label, actual in exact.actual.per_class.items():
        assert sum(report.estimated.per_class[label].covers(actual.delta) for report in reports) >= least
    assert max(report.samples for report in reports) <= 500


def test_far_more_precise_than_a_random_subsample():
    reports, exact = estimates(past_of(*CASES["ordinary"]), 50, method=Probe(500))
    rmse = np.sqrt(np.mean([(report.estimated.delta - exact.actual.delta) ** 2 for report in reports]))
    assert rmse < np.sqrt((exact.actual.broken + exact.actual.fixed) / 500) / 3


def test_unbiased_and_covering_from_an_older_baseline():
    labels, oldest, _ = CASES["ordinary"]
    start = nudged(oldest, 0.5)
    end = nudged(start, 0.3, seed=7) + 0.5 * noise(start.shape, 8)
    engine = PastAccuracy(past_of(labels, oldest, start, end), method=Probe(1000))
    engine.prepare(Blend(0))
    with engine.open(Blend(1)) as session:
        session.begin(session.snapshot(), paired=True)
    reports, truth = [engine.estimate(Blend(2)) for _ in range(200)], true_delta(labels, start, end)
    deltas = np.array([report.estimated.delta for report in reports])
    assert abs(deltas.mean() - truth) <= 4 * deltas.std() / np.sqrt(200)
    assert sum(report.estimated.covers(truth) for report in reports) >= 182
    assert max(report.samples for report in reports) <= 1000


def test_exact_when_the_budget_covers_the_past():
    old, data = network(), blobs(300)
    engine, new = PastAccuracy(data, method=Probe(300)), updated(old)
    engine.prepare(old)
    report = engine.estimate(new)
    assert report.final
    assert (
        report.estimated.low
        == report.estimated.high
        == pytest.approx(accuracy(new, data) - accuracy(old, data), abs=1e-6)
    )


def test_draws_follow_the_seed_and_the_look():
    past = past_of(*CASES["ordinary"])
    first, again, other = ([r.estimated for r in estimates(past, 2, method=Probe(200), seed=s)[0]] for s in (0, 0, 1))
    assert first == again
    assert first[0] != first[1] != other[1]


def test_broken_ids_are_samples_that_broke():
    labels, before, after = CASES["ordinary"]
    (report,), exact = estimates(past_of(labels, before, after), 1)
    broken = ((before.argmax(1) == labels) & (after.argmax(1) != labels)).nonzero()[:, 0].tolist()
    assert exact.broken_ids == {"past": broken}
    assert set() < set(report.broken_ids["past"]) <= set(broken)


@given(st.integers(30, 400), st.integers(2, 30), st.integers(20, 60), st.floats(0, 30), st.integers(0, 99))
def test_any_estimate_is_coherent(size, classes, budget, harshness, seed):
    labels = torch.randint(classes, (size,), generator=torch.Generator().manual_seed(seed))
    labels[0] = classes - 1
    before = trained(labels, seed).round()  # with ties
    (report,), exact = estimates(past_of(labels, before, nudged(before, harshness).round()), 1, method=Probe(budget))
    assert report.samples <= budget
    assert report.estimated.per_class.keys() == set(labels.tolist())
    for part, truth in zip(*([c, *c.per_class.values()] for c in (report.estimated, exact.actual))):
        assert -part.before - 1e-9 <= part.low <= part.delta <= part.high <= 1 - part.before + 1e-9
        assert part.delta == pytest.approx(part.fixed - part.broken)
        assert min(part.broken, part.fixed) >= -1e-9
        assert not part.exact or part.delta == pytest.approx(truth.delta)


@given(st.lists(st.tuples(st.floats(1e-4, 1), st.integers(0, 50)), min_size=1, max_size=20), st.integers(1, 300))
def test_a_draw_spends_its_budget_without_repeats(cells, budget):
    weights, sizes = map(np.array, zip(*cells))
    groups, positions = systematic(allocate(weights, sizes, budget), sizes, np.random.default_rng(0))
    assert len(set(positions)) == len(positions) == min(budget, sizes.sum())
    assert (np.repeat(np.arange(len(sizes)), sizes)[positions] == groups).all()


def test_each_sample_is_drawn_with_its_probability():
    probabilities, sizes, rng = np.array([0.1, 1, 0.45]), np.array([7, 2, 3]), np.random.default_rng(0)
    drawn = np.concatenate([systematic(probabilities, sizes, rng)[1] for _ in range(4000)])
    np.testing.assert_allclose(np.bincount(drawn) / 4000, probabilities.repeat(sizes), atol=0.025)


@given(st.sets(st.integers(0, 40)))
def test_skipping_counts_the_untaken(taken):
    free = [i for i in range(50) if i not in taken]
    assert skipping(np.array(sorted(taken), int), np.arange(len(free))).tolist() == free


@given(st.lists(st.integers(0, 6), min_size=1, max_size=60), st.integers(1, 70))
def test_samples_are_grouped_by_stratum_piece_by_piece(ids, chunk):
    ids = np.array(ids)
    with patch.object(strata, "CHUNK", chunk):
        order = strata._grouped(ids, strata._counts(ids, 7))
    assert sorted(order) == list(range(len(ids)))
    assert ids[order].tolist() == sorted(ids)


def test_a_draw_that_saw_nothing_gets_wilsons_bound():
    size, read, z = 10**9, 500, NormalDist().inv_cdf(0.975)
    zero, sides = np.zeros(1), np.array([[-1.0], [1.0]])
    totals = Totals(Slices(0, Layout({})), zero + size, None, zero, zero, zero, abs(sides) * size / read, sides * size)
    assert totals.change().high == pytest.approx(z**2 / (read + z**2), rel=0.01)


class Biased(torch.nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.bias = torch.nn.Parameter(bias)

    def forward(self, logits):
        return logits + self.bias


def test_ef_steers_the_draw_among_many_classes():
    labels = torch.arange(30_000) % 300
    past = DataLoader(TensorDataset(trained(labels) + 2 * one_hot(labels), labels), batch_size=4096)
    old = Biased(torch.zeros(300))
    new = Biased(-4.0 * (torch.arange(300) % 50 == 0))  # six classes are damaged

    def error(old, new):
        engine = PastAccuracy(past, method=Probe(600, draws=6000))
        engine.prepare(old)
        estimated = np.array([engine.estimate(new).estimated.delta for _ in range(30)])
        return np.sqrt(np.mean((estimated - engine.verify(new).actual.delta) ** 2))

    assert error(old, new) < 0.75 * error(old.forward, new.forward)  # a function shows no weights, so it has no EF
