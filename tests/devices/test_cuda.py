"""What only a real GPU shows: cuDNN's kernels, TF32, CUDA's generator, and memory that really runs out."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pastacc import Gate, GradSum, PastAccuracy, PastAccuracyMonitor, Probe
from lightning_pastacc.experiments.data import digits
from tests.kit import Model, fit, mislabelled, same, weights

pytestmark = pytest.mark.gpu

CUDA = {"accelerator": "cuda", "devices": 1}
PRECISIONS = {"32-true": None, "16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


@pytest.fixture(autouse=True)
def repeatable_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def noisy_digits(size, seed):
    generator = torch.Generator().manual_seed(seed)
    x, y = digits().train.tensors
    rows = torch.randint(len(y), (size,), generator=generator)
    return TensorDataset(x[rows] + 0.4 * torch.randn(size, 1, 8, 8, generator=generator), y[rows])


def convolutions():
    block = [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), *block, nn.Flatten(), nn.Linear(32 * 64, 10))


def attention():
    """Each row of the image is a token. In eval mode the layer takes torch's fused path, which has no gradient."""
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(8, 32), layer, nn.Flatten(), nn.Linear(8 * 32, 10))


def deployed(network=convolutions):
    torch.manual_seed(0)
    model = Model(network(), lr=0.005)
    fit(model, data=noisy_digits(1000, 1), **CUDA)
    return model


@torch.no_grad()
def accuracy(model, past, dtype=None):
    model = deepcopy(model).eval().to("cuda")
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        right = [model(x.to("cuda")).argmax(1).cpu() == y for x, y in DataLoader(past, 128)]
    return torch.cat(right).double().mean().item()


@pytest.mark.parametrize("network", [convolutions, attention])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_nightly_updates_take_one_pass_each_and_leave_training_unchanged(network, precision):
    past = noisy_digits(6000, 0)
    model = deployed(network)
    plain = deepcopy(model)
    for seed in (2, 3, 4):
        before = accuracy(plain, past, PRECISIONS[precision])
        monitor = PastAccuracyMonitor(past, dirpath="state", gate=Gate(0.2), every_n_train_steps=3)
        model.evaluated = 0
        for each, callbacks in ((plain, []), (model, [monitor])):
            torch.manual_seed(seed)
            fit(each, *callbacks, data=noisy_digits(40, seed), precision=precision, **CUDA)
        report = monitor.report
        assert same(weights(model), weights(plain))
        assert report.actual.before == pytest.approx(before, abs=0.002)
        assert report.actual.after == pytest.approx(accuracy(plain, past, PRECISIONS[precision]), abs=0.002)
        assert report.estimated.covers(report.actual.delta)
        assert (report.verdict, report.since_adopted, len(report.ef)) == ("adopt", None, 10)
    assert model.evaluated < 6000 + 2000 + 1000  # the pass, the estimate during training, and the replays


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_rollback_is_confirmed_by_its_replay(precision):
    model = deployed()
    start = weights(model)
    monitor = PastAccuracyMonitor(noisy_digits(6000, 0), gate=Gate(0.01, rollback=True), verify_every=0)
    fit(model, monitor, data=mislabelled(noisy_digits(200, 2)), precision=precision, **CUDA)
    assert (monitor.report.verdict, monitor.report.rolled_back) == ("reject", True)
    assert same(weights(model), start)


def test_a_tolerance_is_reached_with_no_full_pass():
    past = noisy_digits(50_000, 0)
    model = deployed()
    monitor = PastAccuracyMonitor(past, method=Probe(tolerance=0.003), verify_every=0)
    for seed in (2, 3, 4):
        before = accuracy(model, past)
        fit(model, monitor, data=noisy_digits(20, seed), **CUDA)
        estimated = monitor.report.estimated
        assert estimated.covers(accuracy(model, past) - before)
        assert estimated.high - estimated.low <= 2 * 0.003
        assert monitor.report.samples < len(past)


@pytest.mark.parametrize("method", [Probe(300), "boundary", "gradsum", GradSum(max_bytes=400_000)])
def test_ef_is_the_cpus(method):
    old = deployed()
    new = deepcopy(old)
    fit(new, data=noisy_digits(40, 2), **CUDA)

    def ef(device):
        engine = PastAccuracy(noisy_digits(1000, 0), method=method)
        engine.prepare(deepcopy(old.net).to(device))
        return torch.tensor(list(engine.verify(deepcopy(new.net).to(device)).ef.values()))

    on_cpu = ef("cpu")
    assert (ef("cuda") - on_cpu).norm() < 0.1 * on_cpu.norm()


def test_gradsum_halves_its_batches_when_memory_really_runs_out():
    total = torch.cuda.get_device_properties(0).total_memory

    def ask_for_too_much(layer, inputs, outputs):
        if outputs.requires_grad and not layer.training and len(outputs) > 3:
            torch.empty(2 * total, dtype=torch.uint8, device="cuda")

    def ef(model):
        torch.manual_seed(0)
        monitor = PastAccuracyMonitor(noisy_digits(200, 0), method="gradsum")
        fit(model, monitor, data=noisy_digits(40, 2), **CUDA)
        return torch.tensor(list(monitor.report.ef.values()))

    tight = deployed()
    tight.net.register_forward_hook(ask_for_too_much)
    expected = ef(deployed())
    assert (ef(tight) - expected).norm() < 0.02 * expected.norm()
