from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_pastacc.profiling import Record, forecast
from lightning_pastacc.profiling.forecasts import configurations, folds
from lightning_pastacc.profiling.scoring import cross_forecasts, score
from lightning_pastacc.profiling.selection import cost, plan, play, replay


def runs(count, seed):
    """Runs whose early curve misleads: the faster one starts, the lower it ends. The weights show the speed too."""
    rng, epochs, records = np.random.default_rng(seed), np.arange(21.0), []
    for speed in rng.uniform(0.05, 0.5, count):
        accuracy = (0.95 - speed) * (1 - np.exp(-speed * epochs * 4)) + rng.uniform(0, 0.02, 21)
        curves = np.column_stack([accuracy, 1 - accuracy, 1 - accuracy])
        statistics = (1 + speed * epochs)[:, None, None, None] * np.ones((2, 2, 7))
        statistics[:, 0, 1] = np.nan
        config = {"name": f"{speed}"[:3], "id": rng.random(), "seed": 0}
        records.append(Record(config, ["a", "b"], 20, statistics, curves, True, accuracy[-1], "val_acc"))
    return records


def test_forecasts_are_close_and_their_intervals_hold():
    new = runs(200, seed=1)
    result, final = forecast(runs(60, seed=0), new, epoch=1), np.array([run.final_accuracy for run in new])
    assert np.sqrt(np.mean((result.accuracy - final) ** 2)) < final.std() / 5
    assert np.mean((result.low <= final) & (final <= result.high)) >= 0.9
    assert np.mean(result.high - result.low) < 0.1


def test_a_forecast_reads_nothing_after_its_epoch():
    sweep, new = runs(10, seed=0), runs(3, seed=1)
    cut = [
        replace(r, statistics=r.statistics[:4], curves=r.curves[:4], finished=False, final_accuracy=None) for r in new
    ]
    whole = forecast(sweep, new, 3)
    np.testing.assert_array_equal(whole.accuracy, forecast(sweep, cut, 3).accuracy)
    assert (whole.low.max(), whole.high.min()) == (0, 1)  # ten runs cannot support 95%
    with pytest.raises(ValueError, match="from epoch 4"):
        forecast(sweep, cut, 4)


def test_diverged_runs_are_forecast_to_fail():
    def diverge(run):
        statistics, curves = run.statistics.copy(), run.curves.copy()
        statistics[1:], curves[1:] = np.nan, (0, np.inf, np.nan)
        return replace(run, statistics=statistics, curves=curves, final_accuracy=0.0)

    healthy, failed = runs(21, seed=0), [diverge(run) for run in runs(6, seed=1)]
    result = forecast(healthy[1:] + failed[1:], [healthy[0], failed[0]], 2)
    np.testing.assert_allclose(result.accuracy, [healthy[0].final_accuracy, 0], atol=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"final_accuracy": None}, "no final accuracy"),
        ({"final_accuracy": 91.0}, "Log fractions"),
        ({"max_epochs": 3}, "mixes runs whose max_epochs"),
        ({"final_metric": "test_acc"}, "mixes runs whose final_metric"),
    ],
)
def test_an_unfit_sweep_is_refused(change, message):
    first, *others = runs(10, seed=0)
    with pytest.raises(ValueError, match=message):
        forecast([replace(first, **change), *others], others, 1)


def test_a_configuration_is_never_scored_by_its_other_seed():
    """The final accuracies are noise, so only a forecast that had seen the twin could order them."""
    noise = np.random.default_rng(7).uniform(0.1, 0.9, 30)
    sweep = [replace(run, final_accuracy=final) for run, final in zip(runs(30, seed=0), noise)]
    sweep += [replace(run, config={**run.config, "seed": 1}) for run in sweep]
    assert all((held[:30] == held[30:]).all() for held in folds(configurations(sweep), 4))
    assert score(cross_forecasts(sweep, [10], fold_count=3))["kendall_tau"].max() < 0.4


def test_scores_by_hand():
    rows = {"final": [0.2, 0.4, 0.6], "accuracy": [0.2, 0.7, 0.6], "low": [0.1, 0.5, 0.5], "high": [0.3, 0.9, 0.8]}
    scores = score(pd.DataFrame({"method": "forecast", "percent": 5, "epoch": 1, **rows}))
    np.testing.assert_allclose(scores.iloc[0], [np.sqrt(0.09 / 3) / 0.4, 1 / 3, 2 / 3, 0.3])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.permutations(range(40)), st.integers(1, 40), st.integers(20, 200), st.floats(0.05, 1))
def test_rounds_keep_the_budget_and_a_true_judge_finds_the_order(quality, count, epochs, budget):
    rounds, quality = plan(count, epochs, budget), np.array(quality[:count])
    assert cost(rounds) <= budget * epochs * count + 1e-6
    assert all(1 <= length <= epochs and candidates <= count for candidates, length in rounds)
    assert play(rounds, lambda chosen, _: quality[chosen]).tolist() == np.argsort(-quality).tolist()


def test_the_forecast_picks_slow_starters_that_validation_passes_over():
    regret = replay(runs(60, seed=0), budget=0.1, repeats=1)["mean_regret"]
    assert regret["forecast"] < 1 < 3 < regret["last validation accuracy"]
