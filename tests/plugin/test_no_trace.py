"""The model runs as its owner runs it, and training is the same as without the monitor."""

from copy import deepcopy

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.architectures import check as check_architecture
from lightning_pastacc import Gate, PastAccuracyMonitor, Probe
from tests.kit import Model, accuracy, blobs, fit, mislabelled, network, same, trainer, weights
from tests.plugin.test_trainers import OTHERS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")

PAST = blobs(1500)
X, Y = PAST.tensors


class Merging(nn.Linear):
    """Adds its adapter to its weight in eval mode, as loralib does."""

    def __init__(self):
        super().__init__(8, 8)
        self.weight.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, 8))
        self.up = nn.Parameter(0.1 * torch.randn(8, 2))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


class Caching(nn.Linear):
    """Keeps its weight from its first pass in eval mode, until it trains again."""

    def __init__(self):
        super().__init__(8, 8)
        self.cache = {}

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight if self.training else self.cache.setdefault("weight", self.weight.detach().clone()))


class Constrained(nn.Linear):
    """Renormalises its weight in each pass, as EEGNet does."""

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.5)
        return super().forward(x)


class Counting(nn.Module):
    """Its passes, in any mode, drive a schedule in training."""

    def __init__(self):
        super().__init__()
        self.passes = 0
        self.sizes = []
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.passes += 1
        self.sizes.append(len(x))
        self.seen += 1
        self.unsaved = self.unsaved + 1
        return x + self.training / (self.passes + len(self.sizes) + self.seen + self.unsaved)


class Freezing(nn.Linear):
    """Freezes its weight whenever its mode is set, which Lightning never does in a fit without validation."""

    def __init__(self):
        super().__init__(8, 8)

    def train(self, mode=True):
        self.weight.requires_grad_(False)
        return super().train(mode)


def quantisation_aware(warm=True):
    net = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 8), quantization.DeQuantStub())
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(net, inplace=True)
    if warm:
        net(X[:50])
    return net


LAYERS = [Merging, Caching, Constrained, Counting, Freezing, quantisation_aware]


def built(layer, model=Model):
    tail = network()
    return model(nn.Sequential(layer(), tail))


def reloaded_accuracy(layer, model):
    fresh = built(layer)
    fresh.load_state_dict(model.state_dict())
    return accuracy(fresh.apply(quantization.disable_observer), PAST)


@pytest.mark.parametrize("verify_every", [1, 2])
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_that_a_pass_changes(layer, verify_every):
    monitor = PastAccuracyMonitor(PAST, method=Probe(400, draws=50), verify_every=verify_every, every_n_train_steps=3)
    models = [built(layer), built(layer)]
    accuracies = [reloaded_accuracy(layer, models[0])]
    for seed in range(2):
        for model, callbacks in zip(models, ([], [monitor])):
            torch.manual_seed(seed)
            fit(model, *callbacks, seed=seed)
        assert same(*map(weights, models))
        accuracies.append(reloaded_accuracy(layer, models[0]))
        assert monitor.report.estimated.covers(round(1500 * (accuracies[-1] - accuracies[-2])) / 1500)
    assert (monitor.report.actual or monitor.report.cumulative).after == pytest.approx(accuracies[2])
    assert monitor.history[0].change.before == pytest.approx(accuracies[0])


def test_observers_that_have_seen_nothing_round_nothing():
    model = built(lambda: quantisation_aware(warm=False))
    start = weights(model)
    plain = deepcopy(model).apply(quantization.disable_fake_quant)
    fit(model, monitor := PastAccuracyMonitor(PAST, gate=Gate(0.0, rollback=True)), data=mislabelled(blobs(100)))
    assert monitor.report.actual.before == pytest.approx(accuracy(plain, PAST))
    assert monitor.report.rolled_back
    assert same(weights(model), start)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_refusal_leaves_no_trace(layer):
    model = built(layer)
    model.net[1].eval()
    before = weights(model), [each.training for each in model.modules()]
    with pytest.raises(ValueError, match="Regression"):
        PastAccuracyMonitor(TensorDataset(X, X[:, 0])).prepare(model)
    assert same(weights(model), before[0])
    assert [each.training for each in model.modules()] == before[1]


@pytest.mark.parametrize("stage", ["validation", "test"])
def test_the_modules_mode_hooks_run_both_ways(stage):
    calls = []

    def to_eval(self):
        getattr(super(Model, self), f"on_{stage}_model_eval")()
        self.net[0].bias.data += 1
        calls.append(1)

    def to_train(self):
        getattr(super(Model, self), f"on_{stage}_model_train")()
        self.net[0].bias.data -= 1
        calls.append(-1)

    def truth(model):
        shifted = deepcopy(model.net)
        shifted[0].bias.data += 1
        return accuracy(shifted, PAST)

    hooked = type("Hooked", (Model,), {f"on_{stage}_model_eval": to_eval, f"on_{stage}_model_train": to_train})
    model = hooked()
    fit(model, monitor := PastAccuracyMonitor(PAST))
    assert (monitor.report.actual.before, monitor.report.actual.after) == pytest.approx((truth(Model()), truth(model)))
    assert monitor.verify(hooked()).actual.after == pytest.approx(truth(Model()))
    assert calls == [1, -1] * (len(calls) // 2)
    assert model.training


def test_an_optimiser_with_modes_stays_in_the_one_that_it_was_left_in():
    class ScheduleFree(Model):
        def set_mode(self, training):
            (group,) = self.trainer.optimizers[0].param_groups
            if group.get("train_mode", True) != training:
                self.net[0].bias.data += -1 if training else 1
                group["train_mode"] = training

        def on_validation_model_eval(self):
            self.set_mode(False)

        def on_validation_model_train(self):
            self.set_mode(True)

        on_train_end = on_validation_model_eval

    model = ScheduleFree()
    made = fit(model, monitor := PastAccuracyMonitor(PAST, method=Probe(200)))
    assert monitor.report.actual.after == pytest.approx(accuracy(model, PAST))
    assert not made.optimizers[0].param_groups[0]["train_mode"]


def test_hooks_get_each_data_sets_dataloader_idx():
    class Shifting(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] - 5 * dataloader_idx, batch[1]

    parts = {name: blobs(300, seed) for seed, name in enumerate(["first", "second", "third"])}
    past = {
        name: TensorDataset(part.tensors[0] + 5 * i, part.tensors[1]) for i, (name, part) in enumerate(parts.items())
    }
    model = Shifting()
    fit(model, monitor := PastAccuracyMonitor(past, method=Probe(200)))
    for name, part in parts.items():
        assert monitor.report.actual.per_dataset[name].after == pytest.approx(accuracy(model, part))


def test_what_on_estimate_does_to_the_model_stays():
    model = Model()
    monitor = PastAccuracyMonitor(PAST, on_estimate=lambda _: model.load_state_dict(Model().state_dict()))
    fit(model, monitor)
    plain = Model()
    fit(plain)
    assert same(weights(model), weights(Model()))
    assert monitor.report.actual.after == pytest.approx(accuracy(plain, PAST))


class Validated(Model):
    def validation_step(self, batch):
        pass


class Average(pl.Callback):
    """Swaps its moving average in only for validation."""

    def __init__(self, model):
        self.model = deepcopy(model)

    def on_train_batch_end(self, trainer, model, *_):
        for average, parameter in zip(self.model.parameters(), model.parameters()):
            average.data.lerp_(parameter.data, 0.05)

    def on_validation_start(self, trainer, model):
        for average, parameter in zip(self.model.parameters(), model.parameters()):
            average.data, parameter.data = parameter.data, average.data

    on_validation_end = on_validation_start


def validated_fit(model, *callbacks, **settings):
    trainer(*callbacks, **settings).fit(model, DataLoader(mislabelled(blobs(60)), 10), DataLoader(blobs(10), 10))


@pytest.mark.parametrize("sanity", [0, 2])
def test_weights_that_are_swapped_in_for_evaluation_are_the_ones_measured(sanity):
    model, plain = Validated(), Validated()
    average = Average(model)
    monitor = PastAccuracyMonitor(PAST, gate=Gate(1.0), dirpath="state")
    for _ in range(2):
        before = accuracy(average.model, PAST)
        validated_fit(model, monitor, average, num_sanity_val_steps=sanity, max_epochs=2)
        validated_fit(plain, max_epochs=2)
        actual = monitor.report.actual
        assert (actual.before, actual.after) == pytest.approx((before, accuracy(average.model, PAST)))
        assert same(monitor.engine.ledger.state.published.tensors, weights(average.model))
        assert same(weights(model), weights(plain))


def test_they_are_named_if_the_fit_ends_without_showing_them():
    model = Validated()
    monitor = PastAccuracyMonitor(PAST, gate=Gate(1.0))
    with pytest.warns(UserWarning, match="Average swaps other weights in"):
        validated_fit(model, monitor, Average(model), val_check_interval=4)
    assert (monitor.report.verdict, monitor.report.change) == ("undecided", None)


def test_a_rollback_does_not_claim_to_reach_them():
    model = Validated()
    monitor = PastAccuracyMonitor(PAST, gate=Gate(0.01, rollback=True))
    validated_fit(model, monitor, Average(model), max_epochs=3)
    assert (monitor.report.verdict, monitor.report.rolled_back) == ("reject", False)
    assert same(weights(model), weights(Model()))


@pytest.mark.parametrize("interval", [4, 1.0])
@pytest.mark.parametrize("other", ["swa", "ema", "pruning"])
def test_weights_that_change_for_good_are_no_swap(other, interval):
    class Resetting(Validated):
        def on_validation_epoch_start(self):
            pass

    model = Resetting()
    monitor = PastAccuracyMonitor(PAST, gate=Gate(1.0))
    validated_fit(model, monitor, OTHERS[other](), val_check_interval=interval, max_epochs=3)
    assert same(monitor.engine.ledger.state.published.tensors, weights(model))


@pytest.mark.parametrize("name", ["timm levit_conv_128s", "torchvision shufflenet_v2_x0_5", "transformers gpt2"])
def test_architectures(name):
    check_architecture(name, verify_every=3)
