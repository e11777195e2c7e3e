from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from benchmarks.coverage import estimates
from benchmarks.synthetic import hard_cases, past_of
from lightning_pastacc.experiments.data import Data, digits
from lightning_pastacc.experiments.episodes import episodes
from lightning_pastacc.experiments.runner import run
from lightning_pastacc.experiments.subsample import subsample
from lightning_pastacc.reporting import cli as report
from lightning_pastacc.reporting.runs import Run, find_runs
from tests.kit import python

SMALL = ["updates=3", "initial.epochs=2", "trainer=cpu"]


def configured(*overrides):
    with initialize_config_module("lightning_pastacc.conf", version_base="1.3"):
        return compose("config", [*SMALL, *overrides], return_hydra_config=True)


def ran(*overrides):
    return run(configured(*overrides), Path.cwd(), "test")


def test_the_past_grows_and_new_data_is_logged():
    result = ran("logger=csv")
    sizes = [report.actual.size for report in result.reports]
    assert sizes == [598, 698, 798]
    assert all(report.samples == 200 for report in result.reports)
    logged = pd.read_csv("csv/metrics.csv").dropna(subset="new_data/accuracy_after")
    assert list(logged.step) == [1, 2, 3]
    # what an update reached on its own test part is what the next one finds there
    found = [r.actual.per_dataset[f"dataset {r.update - 1}"].before for r in result.reports[1:]]
    assert list(logged["new_data/accuracy_after"][:2]) == pytest.approx(found)


def test_rivals_are_scored_on_the_same_training():
    result = ran("experiment=compare", "updates=6", "model=cnn_bn", "logger=none", "time_test_every=3")
    assert list(result.scores) == ["probe", "boundary", "gradsum", "subsample", "no change"]
    assert len({tuple(r.actual.delta for r in reports) for reports in result.histories.values()}) == 1
    assert result.scores["probe"]["draws"] == 6 * 7
    x, y = (np.array(result.paper[axis])[:-1] for axis in "xy")
    assert result.paper["r2_by_update"][3] == pytest.approx(1)  # a line through two points
    assert x.shape == y.shape == (5, 10)
    result.save(Path.cwd())
    assert Run.load(Path("run.json")) == result
    report.main(["."])
    assert Path("report.html").read_text().count("data:image/png") == 5


def test_a_rejected_update_is_retried():
    result = ran("gate=rollback", "fine_tune.lr=1", "retry=[{lr:0.5},{lr:1e-7}]", "updates=1", "logger=none")
    assert [report.verdict for report in result.reports] == ["reject", "reject", "adopt"]
    assert len({report.actual.before for report in result.reports}) == 1


@pytest.mark.parametrize("drift", ["rotation", "noise", "contrast", "skew", "mislabelled"])
def test_drift_changes_the_later_data(drift):
    data = replace(digits(), ordered=True)
    plain, drifted = episodes(data, 10), episodes(data, 10, drift=instantiate(configured(f"drift={drift}").drift))
    equal = [[all(map(torch.equal, a.tensors, b.tensors)) for a, b in zip(plain[u], drifted[u])] for u in (0, 10)]
    assert equal == [[True, True], [False, drift == "mislabelled"]]


@pytest.mark.parametrize("model", ["resnet18", "gru"])
def test_other_models(model):
    assert ran(f"model={model}", "updates=1", "initial.epochs=1", "fine_tune.epochs=1", "logger=none").reports[0].final


def test_a_users_module_and_data_plug_in():
    result = ran("data._target_=tests.kit.blobs", "model._target_=tests.kit.Model", "~model.hidden", "logger=none")
    assert result.reports[0].actual.size == 100
    assert result.reports[0].actual.per_class.keys() == {0, 1, 2, 3}


@given(st.integers(30, 200), st.integers(30, 100), st.integers(1, 10), st.booleans())
def test_episodes_use_every_sample_once(train, test, updates, ordered):
    ids = torch.arange(train + test)
    parts = episodes(
        Data(TensorDataset(ids[:train], 0 * ids[:train]), TensorDataset(ids[train:], 0 * ids[train:]), ordered), updates
    )
    used = torch.cat([part.tensors[0] for side in zip(*parts) for part in side])
    assert len(parts) == updates + 1
    assert torch.equal(used if ordered else used.sort().values, ids)
    assert (len(parts[0].train), len(parts[0].test)) == (train * 2 // 3, test * 2 // 3)


def test_the_simulated_subsample_has_a_real_ones_error():
    labels, before, after = hard_cases(10_000)["ordinary"]
    actual, rng = estimates(past_of(labels, before, after), 0)[1].actual, np.random.default_rng(0)
    flips = ((after.argmax(1) == labels).float() - (before.argmax(1) == labels).float()).numpy()
    real = [rng.choice(flips, 2000, replace=False).mean() for _ in range(1000)]
    simulated = [subsample(actual, 2000, rng).delta for _ in range(1000)]
    assert np.std(simulated) == pytest.approx(np.std(real), rel=0.1)
    assert np.mean(simulated) == pytest.approx(flips.mean(), abs=4 * np.std(real) / np.sqrt(1000))


def pastacc(*overrides, check=True):
    return python(
        "-m", "lightning_pastacc.experiments.cli", *overrides, *SMALL, "updates=1", "hydra.sweep.dir=sweep", check=check
    )


@pytest.mark.parametrize("how", ["strategy=ddp_spawn", "hydra/launcher=joblib"])
def test_sweeps(how):
    assert pastacc("-m", "model=mlp,cnn", how).stdout.count("estimated_vs_actual.png") == 2
    assert list(find_runs(Path("sweep"))) == ["0_digits_mlp", "1_digits_cnn"]
    report.main(["sweep"])
    assert "2 runs" in Path("sweep/report.html").read_text()


def test_slurm_gets_a_task_for_each_device():
    launcher = configured("hydra/launcher=slurm", "strategy=fsdp", "strategy.devices=4").hydra.launcher
    assert (launcher.tasks_per_node, launcher.gpus_per_node, launcher.nodes) == (4, 4, 1)
