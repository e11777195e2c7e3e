"""What a GPU would bring: another device, coarser rounding, and memory that runs out."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning_pastacc import PastAccuracy, PastAccuracyMonitor, Probe
from tests.kit import ROOT, Model, accuracy, blobs, fit, network, python, same, updated, weights

PAST = blobs(1000)


def test_on_the_simulated_device():
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/devices/on_device.py")


def test_prepare_before_ddp_fork():
    assert python(ROOT / "tests/devices/forked.py").stdout.split()[-1] == "same"


def test_a_folder_from_a_device_that_this_machine_lacks():
    model = Model()
    fit(model, monitor := PastAccuracyMonitor(PAST))
    engine = monitor.engine
    placement = replace(engine.ledger.state.placement, device="npu:3", dtype="float16", autocast=True)
    engine.ledger.state = replace(engine.ledger.state, placement=placement)
    assert engine.verify(new := updated(model)).actual.after == pytest.approx(accuracy(new, PAST))


class Limited(Model):
    """Its backward pass in eval mode fits only `room` samples. `counter.sizes` has those that it was given."""

    def __init__(self, room, error=torch.OutOfMemoryError("CUDA out of memory.")):  # noqa: B008
        super().__init__()
        self.room = room
        self.error = error
        self.counter.sizes = []

    def forward(self, x):
        logits = super().forward(x)
        if logits.requires_grad and not self.training:
            logits.register_hook(self.take)
        return logits

    def take(self, gradient):
        self.counter.sizes.append(len(gradient))
        if len(gradient) > self.room:
            raise self.error


def trained(model, **settings):
    torch.manual_seed(0)
    fit(model, monitor := PastAccuracyMonitor(PAST, **settings))
    return monitor.report


@pytest.mark.parametrize("method", ["probe", "gradsum"])
def test_gradsum_stays_within_trainings_batch_and_shrinks_when_memory_runs_out(method):
    roomy, tight = Limited(1000), Limited(3)
    expected = trained(roomy, method=method)
    assert max(roomy.counter.sizes) == 10
    assert trained(tight, method=method).ef == pytest.approx(expected.ef, rel=1e-3)
    assert sum(size > 3 for size in tight.counter.sizes) <= 2


@pytest.mark.parametrize("method", ["probe", "gradsum"])
@pytest.mark.parametrize(
    ("error", "why"), [(torch.OutOfMemoryError(), "memory ran out"), (RuntimeError("no derivative"), "no derivative")]
)
def test_the_fit_goes_on_without_ef(method, error, why):
    model, plain = Limited(0, error), Model()
    report = trained(model, method=method)
    torch.manual_seed(0)
    fit(plain)
    assert same(weights(model), weights(plain))
    assert (report.ef, report.actual.after) == ({}, pytest.approx(accuracy(plain, PAST)))
    assert why in report.reason


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="an older torch")
def test_a_recurrent_model_after_fp32_precision_was_set():
    script = """
import torch
from lightning_pastacc import PastAccuracy
from tests.core.test_inputs import DATA, Recurrent, updated
torch.backends.cudnn.rnn.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
torch.backends.cudnn.conv.fp32_precision = "ieee"
engine = PastAccuracy(DATA)
engine.prepare(model := Recurrent())
print(len(engine.estimate(updated(model)).ef), torch.backends.cudnn.enabled)
"""
    assert python("-c", script).stdout.split() == ["4", "True"]


class Rounding(nn.Module):
    """Adds errors of the size that TF32 gives pretrained ResNets. They depend on the batch's shape."""

    def forward(self, logits):
        generator = torch.Generator().manual_seed(len(logits))
        return logits + 0.01 * logits.abs().mean().detach() * (2 * torch.rand(logits.shape, generator=generator) - 1)


def test_rounding_neither_refuses_a_model_nor_voids_its_evaluation():
    model = Model(nn.Sequential(network(), Rounding()))
    engine = PastAccuracy(PAST, method=Probe(200))
    with pytest.raises(ValueError, match="others in its batch"):
        engine.prepare(model)
    torch.set_float32_matmul_precision("high")
    try:
        engine.prepare(model)
        model.evaluated = 0
        engine.prepare(model)
        assert model.evaluated == 2 * 128  # a replay, and its noise
        model.net[0][2].register_forward_hook(lambda _, __, logits: logits + 0.3 * torch.eye(4)[0])
        engine.prepare(model)
        assert model.evaluated > 1000
    finally:
        torch.set_float32_matmul_precision("highest")
