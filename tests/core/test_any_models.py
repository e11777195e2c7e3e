"""Any two models can be compared, and whatever their state holds is published and put back."""

from copy import deepcopy
from dataclasses import dataclass

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.ao.quantization import quantize_dynamic

from lightning_pastacc import Gate, PastAccuracy, Probe, load_adopted
from tests.kit import blobs, mislabelled, network, same, step, updated, weights

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*quantiz")

PAST = blobs(4000)
X, Y = PAST.tensors
BAD = mislabelled(blobs(200, 3))


@torch.no_grad()
def right(model):
    return (model(X).argmax(1) == Y).double().mean().item()


def grown(net):
    net = deepcopy(net)
    head = nn.Linear(16, 6)
    head.weight.data[:4] = net[2].weight.data
    head.bias.data[:4] = net[2].bias.data
    net[2] = head
    return net


def distilled(net):
    return step(nn.Sequential(nn.Linear(8, 5), nn.ReLU(), nn.Linear(5, 4)), blobs(300, 50), steps=30)


def with_adapter(net, data=None):
    wrapped = get_peft_model(deepcopy(net), LoraConfig(r=2, target_modules=["0", "2"]))
    return step(wrapped, blobs(20, 1) if data is None else data, steps=3 if data is None else 20)


MODELS = {
    "grown head": grown,
    "distilled": distilled,
    "float64": lambda net: nn.Sequential(Cast(), updated(net).double()),
    "adapter": with_adapter,
    "merged adapter": lambda net: with_adapter(net).merge_and_unload(),
    "exported": lambda net: export(updated(net)),
    "function": lambda net: updated(net).forward,
}


class Cast(nn.Module):
    def forward(self, x):
        return x.double()


def export(net):
    return torch.export.export(net.eval(), (X[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("first", [False, True], ids=["to it", "from it"])
def test_any_two_models(name, first):
    models = [network(), MODELS[name](network())]
    old, new = reversed(models) if first else models
    PastAccuracy(PAST, dirpath="state", gate=Gate(0.5)).prepare(old)
    engine = PastAccuracy(PAST, dirpath="state", gate=Gate(0.5), method=Probe(500))
    estimate = engine.estimate(new)
    assert estimate.samples == 500
    assert estimate.estimated.covers(right(new) - right(old))
    assert estimate.ef or "No EF" in estimate.reason
    report = engine.verify(new)
    assert (report.actual.before, report.actual.after) == pytest.approx((right(old), right(new)))
    assert report.verdict == "adopt"


def test_the_interval_holds_between_unrelated_models():
    old = network()
    new = distilled(old)
    engine = PastAccuracy(PAST, method=Probe(400))
    engine.prepare(old)
    estimates = [engine.estimate(new).estimated for _ in range(100)]
    assert sum(estimate.covers(right(new) - right(old)) for estimate in estimates) >= 92


def test_an_adapter_that_is_switched_on_is_another_model():
    model = with_adapter(network(), BAD)
    engine = PastAccuracy(PAST, gate=Gate(0.01, rollback=True), method=Probe(500))
    with model.disable_adapter():
        engine.prepare(model)
    estimate = engine.estimate(model)
    assert (estimate.verdict, estimate.ef) == ("reject", {})
    report = engine.verify(model)
    assert report.actual.delta == pytest.approx(right(model) - right(network()))
    assert (report.verdict, report.rolled_back) == ("reject", False)
    assert "not rolled back" in report.reason


def test_another_precision_is_another_model():
    model = network()
    engine = PastAccuracy(PAST)
    engine.prepare(model)
    with torch.autocast("cpu", torch.bfloat16):
        after = right(model)
        actual = engine.verify(model).actual
    assert (actual.before, actual.after) == pytest.approx((right(model), after))
    assert actual.broken > 0


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(8, 16, batch_first=True)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.cell(x[:, None])[0][:, 0])


def int8(net):
    return quantize_dynamic(net, {nn.Linear, nn.LSTM})


@pytest.mark.parametrize("build", [network, lambda: step(Recurrent(), blobs(300, 50), steps=40)], ids=["MLP", "LSTM"])
def test_int8_weights_are_compared_published_and_put_back(build):
    torch.manual_seed(0)
    net = build()
    model = int8(net)
    engine = PastAccuracy(PAST, gate=Gate(0.02, rollback=True), dirpath="state")
    engine.prepare(net)
    report = engine.verify(model)
    assert (report.verdict, report.actual.after) == ("adopt", pytest.approx(right(model), abs=0.003))
    good = model(X)
    bad = int8(step(deepcopy(net), BAD, steps=30))
    model.load_state_dict(bad.state_dict())
    assert engine.verify(model).rolled_back
    assert torch.equal(model(X), good)
    assert torch.equal(load_adopted(bad, "state")(X), good)


@dataclass
class Calibration:
    bias: float


class Stateful(nn.Module):
    """Class 0's logit gets a bias, which is kept in one of the ways below."""

    def __init__(self, pack, unpack):
        super().__init__()
        self.net = network()
        self.pack = pack
        self.unpack = unpack
        self.bias = 0.0
        self.register_buffer("scale", torch.ones(4), persistent=False)

    def forward(self, x):
        return self.net(x) * self.scale + self.bias * torch.eye(4)[0]

    def get_extra_state(self):
        return self.pack(self.bias)

    def set_extra_state(self, state):
        self.bias = self.unpack(state)


EXTRA_STATES = {
    "tensor": (torch.tensor, float),
    "dict": (lambda bias: {"bias": [bias, None], 3: b"raw"}, lambda state: state["bias"][0]),
    "dataclass": (Calibration, lambda state: state.bias),
    "array": (lambda bias: torch.tensor([bias]).numpy(), lambda state: float(state[0])),
}


@pytest.mark.parametrize("kind", EXTRA_STATES)
def test_extra_state_and_non_persistent_buffers_are_put_back(kind):
    model = Stateful(*EXTRA_STATES[kind])
    good = model(X)
    engine = PastAccuracy(PAST, gate=Gate(0.01, rollback=True), dirpath="state")
    engine.prepare(model)
    for damage in (lambda: setattr(model, "bias", 5.0), lambda: model.scale.neg_()):
        damage()
        assert engine.verify(model).rolled_back
        assert torch.equal(model(X), good)
    model.bias = 5.0
    assert torch.equal(load_adopted(model, "state")(X), good)
    if kind == "tensor":
        assert same(load_file("state/adopted.safetensors"), weights(model))


def test_state_that_only_a_pickle_could_hold_is_named():
    engine = PastAccuracy(PAST, gate=Gate(0.5), dirpath="state")
    engine.prepare(network())
    assert "lack _extra_state" in engine.verify(Stateful(lambda bias: range(3), None)).reason


def test_a_rejected_model_of_another_shape_is_left_as_it_is():
    engine = PastAccuracy(PAST, gate=Gate(0.01, rollback=True))
    engine.prepare(network())
    model = step(grown(network()), BAD, steps=10)
    trained = weights(model)
    report = engine.verify(model)
    assert (report.verdict, report.rolled_back) == ("reject", False)
    assert "not rolled back" in report.reason
    assert same(weights(model), trained)


def test_load_adopted_names_the_layer_that_differs():
    PastAccuracy(PAST, gate=Gate(0.01), dirpath="state").prepare(network())
    with pytest.raises(ValueError, match=r"2\.(weight|bias)"):
        load_adopted(grown(network()), "state")
    with pytest.raises(RuntimeError, match="no earlier adopted weights"):
        load_adopted(network(), "state", previous=True)
