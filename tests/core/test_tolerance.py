"""Updates with no full pass: a tolerance, a guide that stays fresh, and the panel as the rival."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.coverage import after_two_updates, estimates, record
from benchmarks.synthetic import Blend, hard_cases, nudged, past_of, trained, with_confident_broken
from lightning_pastacc import Gate, PastAccuracy, PastAccuracyMonitor, Probe
from tests.kit import Model, accuracy, baseline, blobs, fit

CASES = hard_cases(20_000)
HIDDEN = ["0.5% broken, all confident", "the same beside an ordinary update", "model destroyed"]


def half_width(change):
    return (change.high - change.low) / 2


@cache
def line(size=60_000, updates=16):
    """(labels, each version's logits, each update's flips). About 1.5% flip in each."""
    labels = torch.arange(size) % 10
    versions = [trained(labels)]
    for seed in range(updates):
        versions.append(nudged(versions[-1], seed=10 + seed))
    right = np.stack([(logits.argmax(1) == labels).numpy() for logits in versions]).astype(float)
    return labels, versions, np.diff(right, axis=0)


def follow(method, seed=0, dirpath=None):
    """(the reports of the line's updates, their errors). With a `dirpath`, each update has an engine of its own."""
    labels, versions, flips = line()
    past = past_of(labels, *versions)
    engine = PastAccuracy(past, method=method, seed=seed, dirpath=dirpath)
    engine.prepare(Blend(0))
    reports = []
    for version in range(1, len(versions)):
        engine = PastAccuracy(past, method=method, seed=seed, dirpath=dirpath) if dirpath else engine
        reports.append(record(engine, Blend(version)))
    return reports, np.array([report.estimated.delta for report in reports]) - flips.mean(1)


def panel_error(samples):
    flips = line()[2]
    return np.sqrt(flips.var(1).mean() * (1 / samples - 1 / flips.shape[1]))


@pytest.mark.parametrize("case", ["ordinary", "a class of five", *HIDDEN])
def test_stopping_at_the_tolerance_keeps_the_coverage(case):
    reports, exact = estimates(past_of(*CASES[case]), 60, method=Probe(500, tolerance=0.004))
    assert max(half_width(report.estimated) for report in reports) <= 0.004
    assert sum(report.estimated.covers(exact.actual.delta) for report in reports) >= binom.ppf(0.001, 60, 0.95)


@pytest.mark.parametrize("tolerance", [0.002, 0.01])
@pytest.mark.parametrize("case", ["ordinary", *HIDDEN])
def test_and_so_it_does_with_no_full_pass(case, tolerance):
    reports, exact = after_two_updates(*CASES[case], draws=25, method=Probe(1000, tolerance=tolerance))
    least = binom.ppf(0.001, 25, 0.95)
    assert max(half_width(report.estimated) for report in reports) <= tolerance
    assert sum(report.estimated.covers(exact.actual.delta) for report in reports) >= least
    for label, actual in exact.actual.per_class.items():
        assert sum(report.estimated.per_class[label].covers(actual.delta) for report in reports) >= least


def test_a_tolerance_that_the_budget_meets_reads_no_more():
    (loose,), _ = estimates(past_of(*CASES["ordinary"]), 1, method=Probe(tolerance=0.02))
    (plain,), _ = estimates(past_of(*CASES["ordinary"]), 1)
    assert (loose.estimated, loose.samples) == (plain.estimated, 2000)


def test_a_tolerance_below_one_sample_gives_the_exact_change():
    (report,), exact = estimates(past_of(*CASES["ordinary"]), 1, method=Probe(tolerance=1e-7))
    assert (report.estimated, report.samples, report.final) == (exact.actual, 20_000, True)


@pytest.mark.parametrize("tolerance", [0, -0.001, 0.05, 5, float("nan"), "0.001"])
def test_a_tolerance_is_a_small_fraction(tolerance):
    with pytest.raises(ValueError, match=r"0\.0005 is 0\.05 points"):
        Probe(tolerance=tolerance)


def test_errors_do_not_pile_up_and_the_work_does_not_grow():
    reports, errors = follow(Probe(tolerance=0.002))
    samples = [report.samples for report in reports]
    assert np.abs(errors.cumsum()).max() < 0.002
    assert np.mean(samples[-5:]) < 1.25 * np.mean(samples[2:7]) < 0.25 * 60_000
    assert np.sqrt(np.mean(errors**2)) < panel_error(np.mean(samples))


def test_the_estimated_changes_add_up_to_the_change_of_the_estimated_accuracy():
    labels, versions, _ = line()
    engine = PastAccuracy(past_of(labels, *versions), method=Probe(tolerance=0.002))
    engine.prepare(Blend(0))
    record(engine, Blend(1))
    record(engine, Blend(2))
    first = baseline(engine).accuracy.delta[0]
    summed = sum(record(engine, Blend(version)).estimated.delta for version in (3, 4, 5))
    assert summed == pytest.approx((baseline(engine).accuracy.delta[0] - first) / len(labels))


@pytest.mark.parametrize("method", [Probe(1000), Probe(1000, tolerance=0.008), Probe(6000)])
def test_a_small_draw_beats_a_panel_of_its_size(method):
    runs = [follow(method, seed) for seed in range(4)]
    samples = np.mean([report.samples for reports, _ in runs for report in reports])
    errors = np.array([errors for _, errors in runs])
    reaches = np.array([[half_width(report.estimated) for report in reports] for reports, _ in runs])
    assert np.sqrt(np.mean(errors**2)) < 0.85 * panel_error(samples)
    assert np.mean(np.abs(errors) <= reaches) > 0.9


@pytest.mark.parametrize("method", [Probe(1000), Probe(tolerance=0.002)])
def test_what_is_kept_lasts_in_the_folder(method):
    in_memory, stored = (follow(method, dirpath=dirpath)[0] for dirpath in (None, "state"))
    assert [report.estimated for report in stored] == [report.estimated for report in in_memory]


@pytest.mark.parametrize("method", [Probe(500), Probe(500, tolerance=0.002)])
@pytest.mark.parametrize("share", [0.9, 1.1])
def test_a_gate_near_its_limit_is_seldom_wrong(method, share):
    labels, before, _ = CASES["ordinary"]
    after = with_confident_broken(before, labels, round(share * 200))
    reports, exact = after_two_updates(labels, before, after, draws=20, gate=Gate(0.01), method=method)
    assert exact.verdict == ("adopt" if share < 1 else "reject")
    assert sum(report.verdict != exact.verdict for report in reports) <= 2


@pytest.mark.parametrize("method", [Probe(1000), Probe(tolerance=0.002)])
def test_small_losses_add_up_to_the_total_limit(method):
    labels = torch.arange(30_000) % 10
    versions = [trained(labels)]
    for seed in range(4):
        versions.append(with_confident_broken(versions[-1], labels, 300, seed=seed))
    engine = PastAccuracy(past_of(labels, *versions), method=method, gate=Gate(0.05, max_total_drop=0.035))
    engine.prepare(Blend(0))
    assert [record(engine, Blend(version)).verdict for version in range(1, 5)] == ["adopt"] * 3 + ["reject"]


@pytest.mark.parametrize("method", [Probe(1000), Probe(tolerance=0.002)])
@pytest.mark.parametrize("change", ["add", "remove", "relabel", "append"])
def test_a_past_that_changes_is_nobodys_loss(method, change):
    labels, versions, _ = line()
    x = torch.stack(versions[:5], 1)
    labels = labels.clone()
    ends = {"a": (0, 30_000), "b": (30_000, 40_000)}
    parts = {name: TensorDataset(x[start:end], labels[start:end]) for name, (start, end) in ends.items()}
    engine = PastAccuracy({name: DataLoader(part, 4096) for name, part in parts.items()}, method=method)
    engine.prepare(Blend(0))
    record(engine, Blend(1))
    record(engine, Blend(2))
    if change == "add":
        parts["c"] = TensorDataset(x[40_000:50_000], (labels[40_000:50_000] + 1) % 10)
        engine.add_past(DataLoader(parts["c"], 4096), "c")
    elif change == "remove":
        engine.remove_past("a")
        del parts["a"]
    elif change == "relabel":
        labels[:3000] = (labels[:3000] + 1) % 10
    else:
        parts["b"].tensors = x[30_000:50_000], torch.cat([labels[30_000:40_000], (labels[40_000:50_000] + 1) % 10])
    for version in (3, 4):
        report = record(engine, Blend(version), ready=False)
        inputs, targets = (torch.cat(column) for column in zip(*(part.tensors for part in parts.values())))
        was, now = ((inputs[:, v].argmax(1) == targets).double().mean().item() for v in (version - 1, version))
        assert report.estimated.size == len(targets)
        assert report.estimated.covers(now - was)
        assert half_width(report.estimated) <= (method.tolerance or 0.04)


@given(
    st.integers(100, 3000),
    st.integers(2, 12),
    st.sampled_from([None, 0.002, 0.04]),
    st.floats(0, 5),
    st.integers(0, 99),
)
def test_any_estimate_with_no_full_pass_is_coherent(size, classes, tolerance, harshness, seed):
    labels = torch.randint(classes, (size,), generator=torch.Generator().manual_seed(seed))
    labels[0] = classes - 1
    before = trained(labels, seed).round()  # with ties
    method = Probe(20, tolerance=tolerance)
    (report,), exact = after_two_updates(labels, before, nudged(before, harshness).round(), draws=1, method=method)
    assert half_width(report.estimated) <= (tolerance or 1)
    for part, truth in zip(*([c, *c.per_class.values()] for c in (report.estimated, exact.actual)), strict=True):
        assert -1 <= part.low <= part.delta <= part.high <= 1
        assert part.size == truth.size
        assert not part.exact or part.delta == pytest.approx(truth.delta)


def test_the_callback_runs_no_full_pass_after_the_first():
    model = Model()
    past = blobs(60_000)
    monitor = PastAccuracyMonitor(DataLoader(past, 2048), method=Probe(tolerance=0.002), verify_every=0)
    fit(model, monitor)
    for seed in range(2, 6):
        model.evaluated = 0
        before = accuracy(model, past)
        fit(model, monitor, seed=seed)
        assert model.evaluated < 30_000
        assert monitor.report.estimated.covers(accuracy(model, past) - before)
        assert monitor.report.ef


def test_between_full_passes_the_first_answer_is_refined():
    model = Model()
    past = blobs(60_000)
    first = []
    monitor = PastAccuracyMonitor(DataLoader(past, 2048), method=Probe(500), verify_every=4, on_estimate=first.append)
    for seed in range(4):
        before = accuracy(model, past)
        trainer = fit(model, monitor, seed=seed)
        refined = monitor.report.estimated
        assert first[-1].samples <= 500 < 5000 < monitor.report.samples <= 500 + 6000
        assert refined.covers(accuracy(model, past) - before)
        assert half_width(refined) < half_width(first[-1].estimated) / 3
        assert trainer.callback_metrics["pastacc/refined_delta"] == pytest.approx(refined.delta)
