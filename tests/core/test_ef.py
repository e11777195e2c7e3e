from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_pastacc import Boundary, GradSum, PastAccuracy
from tests.kit import baseline, blobs, logits, network, step, updated


def cross_entropy(scores, targets):
    return F.cross_entropy(scores, targets, reduction="none")


def brier(scores, targets):
    return ((scores.softmax(1) - F.one_hot(targets, scores.shape[1])) ** 2).sum(1)


def double(data):
    return TensorDataset(data.tensors[0].double(), data.tensors[1])


def literal_ef(old, new, data, loss):
    """Definitions 2 to 5 of the paper, one sample at a time."""
    delta = [after - before for before, after in zip(old.parameters(), new.parameters())]
    ef = {}
    for x, t in data:
        y = old(x[None])
        first, second = y[0].topk(2).indices

        def effect(value):
            return -sum((g * d).sum() for g, d in zip(torch.autograd.grad(value, list(old.parameters())), delta)).item()

        if first != t:
            term = effect(loss(y, t[None]) - loss(y, first[None]))
        else:
            term = -effect(loss(y, second[None]) - loss(y, t[None]))
        ef[int(t)] = ef.get(int(t), 0) + term
    return ef


def ef_of(old, new, past, method):
    engine = PastAccuracy(past, method=method)
    engine.prepare(old)
    return engine.estimate(new).ef


@pytest.mark.parametrize("batch_size", [1, 7, 500])
@pytest.mark.parametrize("loss", [None, brier])
def test_gradsum_is_the_papers_ef(batch_size, loss):
    old, data = network().double(), double(blobs(90))
    new = updated(old)
    ef = ef_of(old, new, DataLoader(data, batch_size), GradSum(loss))
    assert ef == pytest.approx(literal_ef(old, new, data, loss or cross_entropy), rel=1e-10)


def margins(model, data, rivals=None):
    scores, labels = logits(model, data), data.tensors[1][:, None]
    rivals = scores.scatter(1, labels, -torch.inf).argmax(1, keepdim=True) if rivals is None else rivals
    return (scores.gather(1, labels) - scores.gather(1, rivals))[:, 0], rivals


def test_boundary_ef_is_the_change_of_a_smoothed_accuracy(monkeypatch):
    old, data = network().double(), double(blobs(2000))
    new = updated(old, steps=1, lr=1e-5)
    before, rivals = margins(old, data)
    smooth = [torch.special.ndtr(m / before.abs().quantile(0.1)) for m in (before, margins(new, data, rivals)[0])]
    truth = {k: (smooth[1] - smooth[0])[data.tensors[1] == k].mean().item() for k in range(4)}
    assert ef_of(old, new, data, "boundary") == pytest.approx(truth, rel=0.01)
    for most_near in (2000, 400):
        monkeypatch.setattr("lightning_pastacc.core.methods.method.MAX_NEAR", most_near)
        capped = [ef_of(old, new, data, Boundary(draws=200))[k] for k in truth]
        assert np.linalg.norm(np.subtract(capped, list(truth.values()))) < 0.3 * np.linalg.norm(list(truth.values()))


@pytest.mark.parametrize("frozen", [False, True])
def test_running_statistics_are_folded_into_ef(frozen):
    """The margins are linear in what comes out of this BatchNorm, so EF must be their whole change."""
    old, data = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4)).double(), double(blobs(200))
    old[0].requires_grad_(not frozen)
    new = deepcopy(old)
    new(3 * data.tensors[0] + 1)
    before, rivals = margins(old, data)
    change = margins(new, data, rivals)[0] - before
    truth = {k: change[data.tensors[1] == k].sum().item() for k in range(4)}
    assert ef_of(old, new, data, "gradsum") == pytest.approx(truth, rel=1e-9)


def test_a_sketch_keeps_to_its_cap_and_near_the_dense_ef():
    torch.manual_seed(0)
    old, data = nn.Sequential(nn.Linear(8, 4000), nn.ReLU(), nn.Linear(4000, 4)), blobs(300)
    new = updated(old, lr=0.001)
    engine = PastAccuracy(data, method=GradSum(max_bytes=160_000))
    engine.prepare(old)
    sketched, dense = (
        np.array(list(ef.values())) for ef in (engine.estimate(new).ef, ef_of(old, new, data, "gradsum"))
    )
    assert baseline(engine).gradients.rows.nbytes <= 160_000
    assert 0 < np.linalg.norm(sketched - dense) < 0.1 * np.linalg.norm(dense)


class NoForwardMode(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize("forward_mode", [True, False])
def test_the_regression_is_refitted_on_todays_past(forward_mode):
    def predict(module, batch):
        return 2 * module(batch[0]) if forward_mode else NoForwardMode.apply(module(batch[0])), batch[1]

    models = [network(norm=True).double()]
    for seed in range(4):
        models.append(updated(models[-1], seed))
    parts = {str(seed): double(blobs(60, seed)) for seed in range(4)}
    grown = PastAccuracy({"0": parts["0"]}, method="gradsum", predict=predict)
    whole = PastAccuracy(parts, method="gradsum", predict=predict)
    for engine in (grown, whole):
        engine.prepare(models[0])
        for (name, part), model in zip(parts.items(), models[1:]):
            engine.add_past(part, name)
            engine.verify(model)
    np.testing.assert_allclose(grown.regression.x, whole.regression.x, rtol=1e-9)
    np.testing.assert_allclose(grown.regression.y, whole.regression.y)


def test_gradsum_holds_only_what_trains():
    model = network()
    model[0].requires_grad_(False)
    engine = PastAccuracy(blobs(), method="gradsum")
    engine.prepare(model)
    assert baseline(engine).gradients.rows.shape == (4, 16 * 4 + 4)
    model[0].requires_grad_(True)
    report = engine.estimate(step(model, blobs(20)))
    assert report.ef == {}
    assert "0.weight" in report.reason


def test_a_loss_must_be_per_sample():
    with pytest.raises(ValueError, match="reduction='none'"):
        PastAccuracy(blobs(), method=GradSum(F.cross_entropy)).prepare(network())
