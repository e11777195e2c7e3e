from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.coverage import estimates
from benchmarks.synthetic import Blend, nudged, past_of, trained, with_confident_broken
from lightning_pastacc import Gate, PastAccuracy, Probe
from tests.kit import blobs, mislabelled, network, same, step, updated, weights

LABELS = torch.arange(20_000) % 10
BEFORE = trained(LABELS)


@pytest.mark.parametrize(("broken", "truth"), [(190, "adopt"), (200, "adopt"), (210, "reject")])
def test_wrong_verdicts_are_rare_beside_the_limit(broken, truth):
    past = past_of(LABELS, BEFORE, with_confident_broken(BEFORE, LABELS, broken))
    reports, exact = estimates(past, 100, method=Probe(500), gate=Gate(0.01))
    assert exact.verdict == truth
    assert {report.verdict for report in reports} <= {"adopt", "reject"}
    assert sum(report.verdict != truth for report in reports) <= 5


@pytest.mark.parametrize("method", ["probe", "gradsum"])
def test_clear_cases_need_few_samples(method):
    for after, verdict in ((nudged(BEFORE, 0.05), "adopt"), (nudged(BEFORE, 2), "reject")):
        reports, _ = estimates(past_of(LABELS, BEFORE, after), 5, gate=Gate(0.01), method=method)
        assert all(r.verdict == verdict and r.samples <= 4000 and not r.final for r in reports)


def test_one_class_can_reject():
    past = past_of(LABELS, BEFORE, with_confident_broken(BEFORE, LABELS, 150, LABELS == 3))
    assert estimates(past, 1, gate=Gate(0.02))[0][0].verdict == "adopt"
    (report,), _ = estimates(past, 1, gate=Gate(0.02, max_class_drop=0.05))
    assert report.verdict == "reject"
    assert "Class 3" in report.reason


def test_small_losses_add_up_from_when_each_data_set_joined():
    versions = [BEFORE[:2000]]
    for _ in range(6):
        versions.append(with_confident_broken(versions[-1], LABELS[:2000], 10))
    engine = PastAccuracy(
        {"old": past_of(LABELS[:2000], *versions)}, gate=Gate(0.01, max_total_drop=0.02), method=Probe(200)
    )
    engine.prepare(Blend(0))
    engine.add_past(past_of(LABELS, *[BEFORE] * 7), "large and unharmed")
    verdicts = [(engine.estimate(Blend(v)).verdict, engine.verify(Blend(v)).verdict) for v in range(1, 6)]
    assert verdicts == [("adopt", "adopt")] * 4 + [("reject", "reject")]
    assert "'old'" in engine.report.reason


def test_rollback_restores_everything_and_keeps_the_record(tmp_path):
    model = network(norm=True)
    deployed, engine = weights(model), PastAccuracy(blobs(), gate=Gate(0.01, rollback=True), dirpath=tmp_path)
    engine.prepare(model)
    report = engine.verify(step(model, mislabelled(blobs(50)), steps=10))
    assert (report.verdict, report.rolled_back, report.final) == ("reject", True, True)
    assert same(weights(model), deployed)
    assert same(load_file(tmp_path / "adopted.safetensors"), deployed)
    assert engine.estimate(model).estimated.delta == 0
    engine.verify(model)
    assert PastAccuracy(blobs(), dirpath=tmp_path).history == [report]


def test_a_rejected_model_is_no_yardstick_for_other_candidates():
    model, engine = network(), PastAccuracy(blobs(), gate=Gate(0.01))
    engine.prepare(model)
    assert engine.verify(step(model, mislabelled(blobs(50)), steps=10)).verdict == "reject"
    assert engine.estimate(updated(model, lr=1e-4)).verdict == "reject"


@pytest.mark.parametrize("budget", [50, 5000])
def test_nan_weights_are_rejected_by_any_gate(budget):
    model, engine = network(), PastAccuracy(blobs(), gate=Gate(1.0), method=Probe(budget))
    engine.prepare(model)
    model[0].weight.data[0, 0] = np.nan
    for report in (engine.estimate(model), engine.verify(model)):
        assert report.verdict == "reject"
        assert report.change.after == pytest.approx(0, abs=1e-3)
        assert "NaN" not in report.to_json()


@pytest.mark.parametrize("limits", [{"max_drop": -0.01}, {"max_drop": 5}, {"max_drop": 0.1, "confidence": 95}])
def test_limits_are_fractions(limits):
    with pytest.raises(ValueError, match=r"0\.01|0\.95"):
        Gate(**limits)


def test_each_candidate_is_one_update_however_often_it_is_verified():
    model, engine = network(), PastAccuracy(blobs(), gate=Gate(0.02))
    engine.prepare(model)
    bad, good = step(deepcopy(model), mislabelled(blobs(50)), steps=10), updated(model, lr=0.01)
    for verb in (engine.estimate, engine.verify):
        for candidate in (bad, bad, good, good):
            verb(candidate)
    assert [(report.update, report.verdict) for report in engine.history] == [(1, "reject"), (2, "adopt")]
    assert all(report.estimated for report in engine.history)


def test_names_that_look_pruned_are_left_alone(tmp_path):
    model = network()
    torch.nn.utils.spectral_norm(model[0])
    step(model, blobs(300), steps=15)
    model[2].register_buffer("weight_mask", torch.zeros(4, 16))
    deployed, engine = weights(model), PastAccuracy(blobs(), gate=Gate(0.01, rollback=True), dirpath=tmp_path)
    engine.prepare(model)
    assert engine.verify(step(model, mislabelled(blobs(50)), steps=10)).rolled_back
    assert same(weights(model), deployed)
    assert same(load_file(tmp_path / "adopted.safetensors"), deployed)
