"""Outputs, batches and labels mean what they do to torchmetrics. What could be read in two ways is refused."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils import data as D
from torchmetrics.functional.classification import binary_accuracy, multiclass_accuracy
from torchvision.datasets import ImageFolder

from lightning_pastacc import Gate, PastAccuracy, Probe
from tests.core.test_inputs import DATA, Then, X, Y, assert_true_change, report_of
from tests.kit import accuracy, blobs, network, updated

VALUES = st.sampled_from([-np.inf, -3e38, -1e4, -1.0, 0.0, 0.5, 2.0, np.inf, np.nan])


@given(st.lists(st.tuples(st.lists(VALUES, min_size=3, max_size=3), st.integers(0, 2)), min_size=1, max_size=40))
def test_right_is_what_torchmetrics_calls_right_unless_a_logit_is_nan(rows):
    logits, labels = map(torch.tensor, zip(*rows))
    engine = PastAccuracy(D.TensorDataset(logits, labels))
    engine.prepare(nn.Identity())
    right = [not z.isnan().any() and multiclass_accuracy(z[None], y[None], 3, "micro") for z, y in zip(logits, labels)]
    assert engine.verify(nn.Identity()).actual.before == pytest.approx(np.mean(right))


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("masked", [[4, 5], [3, 4, 5], [1, 2, 3, 4, 5]], ids=["unused", "one in use", "all but one"])
def test_masked_logits(mask, masked):
    def masking(net):
        return Then(net, lambda z: z.index_fill(1, torch.tensor(masked), mask))

    old = masking(network(classes=6))
    new = masking(updated(network(classes=6), lr=1.0))
    report = report_of(old, new)
    assert (report.actual.before, report.actual.after) == pytest.approx((accuracy(old, DATA), accuracy(new, DATA)))
    assert report.estimated.covers(report.actual.delta)
    assert np.isfinite(list(report.ef.values())).all()


def test_huge_logits_are_no_mask():
    model = Then(network(), lambda z: 1e5 * z + 0.1 * (len(z) % 3))
    assert_true_change(report_of(model, Then(updated(network()), model.function)), network(), updated(network()))
    engine = PastAccuracy(DATA)
    engine.prepare(model)
    model.function = lambda z: 1e5 * (z + torch.eye(4)[0])
    engine.prepare(model)
    assert engine.verify(model).actual.before == pytest.approx(accuracy(model, DATA))


BINARY = blobs(3000, classes=2)


def binary(squash, scale=1.0):
    net = network(classes=2)
    head = nn.Linear(16, 1)
    head.weight.data = scale * net[2].weight.data.diff(dim=0)
    head.bias.data = scale * net[2].bias.data.diff()
    return nn.Sequential(*net[:2], head, squash)


@pytest.mark.parametrize(
    "make",
    [
        lambda: binary(nn.Hardsigmoid()),
        lambda: Then(binary(nn.Identity()), lambda z: 1 / (1 + (-z).exp())),
        lambda: Then(binary(nn.Identity()), lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2),
        lambda: binary(nn.Sigmoid(), scale=0.01),
        lambda: binary(nn.Identity(), scale=0.01),
    ],
    ids=["Hardsigmoid", "by hand", "ensemble", "untrained sigmoid", "small logit"],
)
def test_one_output_is_read_by_its_values(make):
    old = make()
    new = deepcopy(old)
    for parameter in list(new.parameters())[-2:]:
        parameter.data.neg_()
    report = report_of(old, new, BINARY, gate=Gate(0.01))
    truth = [binary_accuracy(model(BINARY.tensors[0])[:, 0], BINARY.tensors[1]).item() for model in (old, new)]
    assert [report.actual.before, report.actual.after] == pytest.approx(truth)
    assert report.verdict == "reject"


def values(outputs, labels):
    return D.TensorDataset(outputs[:, None], labels)


def test_one_value_outside_0_and_1_in_the_whole_past_makes_it_a_logit():
    outputs = torch.rand(3000, generator=torch.Generator().manual_seed(0))
    labels = (outputs > 0.5).long()
    outputs[1235] = -2
    engine = PastAccuracy(values(outputs, labels))
    engine.prepare(nn.Identity())
    assert engine.verify(nn.Identity()).actual.before == pytest.approx(binary_accuracy(outputs, labels))


def test_small_values_are_a_rare_class_probability_or_ambiguous():
    outputs = torch.rand(3000, generator=torch.Generator().manual_seed(0)) / 10
    rare = (torch.arange(3000) % 23 == 0).long()
    engine = PastAccuracy(values(outputs, rare))
    engine.prepare(nn.Identity())
    assert engine.verify(nn.Identity()).actual.before == pytest.approx(binary_accuracy(outputs, rare))
    with pytest.raises(ValueError, match="logit or a probability"):
        PastAccuracy(values(outputs, torch.arange(3000) % 2)).prepare(nn.Identity())


@pytest.mark.parametrize(
    "function", [lambda z: (z,), lambda z: (z, z.repeat(1, 4)), lambda z: [z, z.sum(), None], lambda z: (z, z[:, :2])]
)
def test_the_first_of_a_tuple_is_the_logits(function):
    old = network()
    new = updated(old)
    assert_true_change(report_of(Then(old, function), Then(new, function)), old, new)


@pytest.mark.parametrize("function", [lambda z: (z.repeat(1, 4), z), lambda z: (z, -z), lambda z: (z.sum(), z)])
def test_a_tuple_whose_logits_could_be_elsewhere_is_refused(function):
    with pytest.raises((TypeError, ValueError), match="Pass predict="):
        PastAccuracy(DATA).prepare(Then(network(), function))


@pytest.mark.parametrize(
    "past",
    [
        D.TensorDataset(X, Y, torch.arange(600)),
        D.TensorDataset(X, Y, torch.ones(600), X),
        [(x, y, f"{i}.png") for i, (x, y) in enumerate(DATA)],
        [{"image": x, "label": y} for x, y in DATA],
        [{"input": x, "labels": y} for x, y in DATA],
    ],
    ids=["index", "weight and copy", "path", "label", "labels"],
)
def test_batches_in_other_forms(past):
    old = network()
    new = updated(old)
    assert_true_change(report_of(old, new, past), old, new)


class Masked(Then):
    def forward(self, x, mask=1):
        return self.net(x * mask)


@pytest.mark.parametrize(
    ("past", "model"),
    [
        (D.TensorDataset(X, Y % 2, Y), network()),
        (D.TensorDataset(X, (X > 0).long(), Y), network()),
        (D.TensorDataset(X, Y, X > 0), Masked(network(), None)),
        ([{"input": x, "label": y, "labels": y} for x, y in DATA], network()),
    ],
    ids=["domain first", "mask first", "an input last", "both keys"],
)
def test_a_batch_that_could_be_read_in_two_ways_is_refused(past, model):
    with pytest.raises(TypeError, match="Pass predict="):
        PastAccuracy(past).prepare(model)


@pytest.mark.parametrize("method", [Probe(100), "boundary", "gradsum"])
def test_samples_labelled_minus_100_are_left_out(method):
    kept = torch.arange(600) % 7 > 0
    past = {"some": D.TensorDataset(X, Y.where(kept, -100)), "none": D.TensorDataset(X[:9], 0 * Y[:9] - 100)}
    labelled = D.TensorDataset(X[kept], Y[kept])
    old = network()
    new = updated(old)
    report = report_of(old, new, past, method=method, gate=Gate(0.5, max_total_drop=0.5))
    assert_true_change(report, old, new, labelled)
    assert (report.left_out, report.verdict) == (0, "adopt")
    assert report.joined == {"some": pytest.approx(accuracy(old, labelled))}
    assert report.ef == pytest.approx(report_of(old, new, labelled, method=method).ef, rel=1e-3)


def test_hugging_face_class_labels_must_agree():
    class Table(list):
        def __init__(self, names):
            super().__init__([{"input": torch.eye(2)[0], "label": len(names)}])
            self.features = {"label": SimpleNamespace(names=names)}

    assert len(PastAccuracy({"a": Table(["no", "yes"]), "b": Table(["no"])}).past) == 2
    with pytest.raises(ValueError, match="align_labels_with_mapping"):
        PastAccuracy({"a": Table(["no", "yes"]), "b": Table(["yes"])})


def test_image_folders_must_number_their_classes_alike(tmp_path):
    def folder(names, **settings):
        for name in names:
            (tmp_path / names / name).mkdir(parents=True, exist_ok=True)
            Image.new("L", (1, 1), "abc".index(name)).save(tmp_path / names / name / "0.png")
        return ImageFolder(tmp_path / names, lambda image: torch.eye(3)[image.getpixel((0, 0))[0]], **settings)

    for past in ({"all": folder("abc"), "few": D.Subset(folder("bc"), [0])}, folder("abc") + folder("bc")):
        with pytest.raises(ValueError, match=r"'b' is 1 in .*'b' is 0 in .*target_transform"):
            PastAccuracy(past)
    engine = PastAccuracy({"all": folder("abc"), "first": folder("ab")})
    with pytest.raises(ValueError, match="two ways"):
        engine.add_past(folder("c"))
    engine.add_past(folder("bc", target_transform=lambda label: label + 1))
    engine.prepare(nn.Identity())
    actual = engine.verify(nn.Identity()).actual
    assert (actual.size, actual.before) == (7, 1)
    engine.remove_past("all")
    with pytest.raises(ValueError, match="'b' is 1 in 'first'"):
        engine.add_past(folder("b"))
    engine.remove_past("first")
    engine.add_past(folder("b"))
