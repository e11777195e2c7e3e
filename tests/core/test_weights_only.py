import numpy as np
import pytest
from scipy.stats import linregress

from lightning_pastacc import Boundary, GradSum, PastAccuracy
from lightning_pastacc.core.methods.regression import Regression
from tests.kit import blobs, mislabelled, network, step


@pytest.mark.parametrize(("method", "least_r2"), [("gradsum", 0.5), ("boundary", 0.8)])
def test_a_series_of_updates(method, least_r2):
    model, engine = network(), PastAccuracy(blobs(3000), method=method)
    engine.prepare(model)
    for seed in range(60):
        engine.estimate(step(model, blobs(20, seed), lr=0.05))
        engine.verify(model)
    history = engine.history
    assert [report.estimated is None for report in history[:3]] == [True, True, False]
    assert history[0].ef.keys() == {0, 1, 2, 3}
    assert "two earlier updates" in history[0].reason
    assert all(report.estimated.high - report.estimated.low == pytest.approx(1) for report in history[2:21])
    later = history[21:]
    assert np.median([report.estimated.high - report.estimated.low for report in later]) < 0.05
    assert np.mean([report.estimated.covers(report.actual.delta) for report in later]) >= 0.85
    pairs = np.array([(r.estimated.per_class[k].delta, r.actual.per_class[k].delta) for r in later for k in range(4)])
    assert 1 - np.var(pairs[:, 0] - pairs[:, 1]) / np.var(pairs[:, 1]) > least_r2

    unlike = engine.estimate(step(model, mislabelled(blobs(20)), lr=0.05))
    assert unlike.estimated.high - unlike.estimated.low == pytest.approx(1)
    assert "unlike" in unlike.reason


@pytest.mark.parametrize("method", [GradSum(window=3), Boundary(window=3)])
def test_the_window_bounds_what_is_kept(method, tmp_path):
    model, engine = network(), PastAccuracy(blobs(100), method=method, dirpath=tmp_path)
    engine.prepare(model)
    for seed in range(8):
        engine.verify(step(model, blobs(20, seed)))
    assert len(list(tmp_path.glob("objects/*.safetensors"))) == 2 + (4 if method.name == "gradsum" else 1)
    reopened = PastAccuracy(blobs(100), method=method, dirpath=tmp_path)
    assert reopened.regression.x.shape == (3, 4)
    step(model, blobs(20, 9))
    assert reopened.estimate(model).estimated == engine.estimate(model).estimated


@pytest.mark.parametrize("others", [0, 5])
@pytest.mark.parametrize("faint", [0, 1e-9, 1e-4, 0.1, 1])
def test_one_flip_on_a_faint_signal_does_not_set_the_slope(faint, others):
    signal = others * np.random.default_rng(0).normal(size=(30, 4))
    gain = signal.copy()  # so the true slope is 1
    signal[:, 0] = faint * np.resize([1, -1], 30) / 30
    gain[:, 0] = np.eye(30)[0]
    count = np.full((30, 4), 94)
    assert Regression.pooled(signal / count, gain / count, count).slope == pytest.approx(np.ones(4), abs=0.1)


def test_a_class_with_enough_flips_gets_a_slope_of_its_own():
    signal = 20 * np.random.default_rng(0).normal(size=(1000, 3))
    count = np.full((1000, 3), 500)
    fitted = Regression.pooled(signal / count, signal * [0.5, 1, 2] / count, count)
    assert fitted.slope == pytest.approx([0.5, 1, 2], abs=0.02)


def test_outliers_are_trimmed_on_both_axes_unless_an_iqr_is_zero():
    x = np.append(np.linspace(-1, 1, 20), [50, 0])
    y = np.append(2 * x[:20] + np.sin(np.arange(20)) / 9, [0, 70])
    rare = np.append(np.zeros(19), [1, 0, 0])
    fitted = Regression.trimmed(np.stack([x, x], 1), np.stack([y, rare], 1))
    assert fitted.slope[0] == pytest.approx(linregress(x[:20], y[:20]).slope)
    assert fitted.intercept[0] == pytest.approx(linregress(x[:20], y[:20]).intercept)
    assert fitted.slope[1] == pytest.approx(linregress(np.delete(x, 20), np.delete(rare, 20)).slope)
