"""Odd models and data: the result is right, or the refusal names the cause."""

import json
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data as D
from torch.utils.checkpoint import checkpoint

from lightning_pastacc import PastAccuracy, Probe, Report
from tests.kit import Items, Model, accuracy, blobs, fit, network, updated

DATA = blobs()
X, Y = DATA.tensors


def report_of(old, new, past=DATA, **settings):
    engine = PastAccuracy(past, **{"method": Probe(100), **settings})
    engine.prepare(old)
    engine.estimate(new)
    return engine.verify(new)


def assert_true_change(report, old, new, data=DATA):
    assert report.actual.size == len(data)
    assert (report.actual.before, report.actual.after) == pytest.approx((accuracy(old, data), accuracy(new, data)))
    assert report.actual.broken + report.actual.fixed > 0


class Then(nn.Module):
    def __init__(self, net, function):
        super().__init__()
        self.net, self.function = net, function

    def forward(self, x):
        return self.function(self.net(x))


@pytest.mark.parametrize("function", [lambda z: z.softmax(1), lambda z: z.log_softmax(1), lambda z: {"logits": z}])
def test_outputs_in_other_forms(function):
    old = network()
    new = updated(old)
    report = report_of(Then(old, function), Then(new, function))
    assert_true_change(report, old, new)
    assert report.ef == pytest.approx(report_of(old, new).ef, rel=0.01)


@pytest.mark.parametrize(
    "function",
    [lambda z: z[:, 1] - z[:, 0], lambda z: z.diff(), lambda z: z.diff().sigmoid(), lambda z: z.softmax(1)[:, 1]],
    ids=["flat logit", "logit column", "sigmoid", "softmax column"],
)
def test_a_single_output(function):
    old, data = network(classes=2), blobs(classes=2)
    new = deepcopy(old)
    new[-1].bias.data[0] += 1
    floats = D.TensorDataset(data.tensors[0], data.tensors[1].float()[:, None])
    assert_true_change(report_of(Then(old, function), Then(new, function), floats), old, new, data)


@pytest.mark.parametrize(
    ("past", "rows"),
    [
        (D.TensorDataset(X, F.one_hot(Y).float()), slice(None)),
        (D.DataLoader(Items(DATA), 64, shuffle=True, drop_last=True), slice(None)),
        (D.DataLoader(Items(DATA), 64, num_workers=2), slice(None)),
        (D.DataLoader(DATA, 64, sampler=D.SubsetRandomSampler(range(5, 600, 2))), slice(5, 600, 2)),
        (
            D.DataLoader(DATA, batch_sampler=[range(i, i + 50) for i in (300, 100, 200)]),
            [*range(100, 150), *range(200, 250), *range(300, 350)],
        ),
        (D.DataLoader(DATA, 64, sampler=D.DistributedSampler(DATA, 7, 0)), slice(None)),
        (D.Subset(DATA, range(333)), slice(333)),
        ({"a": D.Subset(DATA, range(100)), "b": D.DataLoader(Items(D.Subset(DATA, range(100, 600))), 7)}, slice(None)),
    ],
    ids=["one-hot", "shuffle", "workers", "subset sampler", "batch sampler", "distributed", "Subset", "mixed"],
)
def test_ways_to_give_the_past(past, rows):
    old = network()
    new = updated(old)
    assert_true_change(report_of(old, new, past), old, new, D.TensorDataset(X[rows], Y[rows]))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.unused, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(3, 3), nn.Linear(8, 4)
        self.b.weight = self.a.weight

    def forward(self, x):
        return self.head(self.b(self.a(x).tanh()))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 8, 2, batch_first=True, dropout=0.3), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 4, 2))[0][:, -1])


class Checkpointed(Tied):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return self.head(checkpoint(self.b, self.a(x).tanh(), use_reentrant=self.reentrant))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("make", [Tied, Recurrent, lambda: Checkpointed(True), lambda: Checkpointed(False)])
def test_odd_models_get_the_true_first_order_ef(make):
    torch.manual_seed(0)
    old, data = make().double(), D.TensorDataset(X.double(), Y)
    new = updated(old, steps=1, lr=1e-6)
    with torch.no_grad():
        before, after = old.eval()(X.double()), new.eval()(X.double())
    rivals = before.scatter(1, Y[:, None], -torch.inf).argmax(1)
    change = (after - before)[range(600), Y] - (after - before)[range(600), rivals]
    engine = PastAccuracy(data, method="gradsum")
    engine.prepare(old)
    assert engine.verify(new).ef == pytest.approx({k: change[k == Y].sum().item() for k in range(4)}, rel=1e-4)
    assert all(parameter.grad is None for parameter in old.parameters())
    engine.add_past(D.TensorDataset(X[:50].double() + 1, Y[:50]))
    assert engine.verify(updated(new)).actual.size == 650


@pytest.mark.gpu
def test_an_lstm_with_dropout_on_cuda():
    from lightning_pastacc import PastAccuracyMonitor

    model, monitor = Model(Recurrent()), PastAccuracyMonitor(DATA, method=Probe(100))
    fit(model, monitor, accelerator="cuda", devices=1)
    assert all(monitor.report.ef.values())
    assert monitor.report.actual.after == pytest.approx(accuracy(model, DATA), abs=0.01)


def test_a_hugging_face_classifier_with_padded_batches():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    old = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=30, num_labels=3, initializer_range=0.5, **sizes)
    )
    new, texts = deepcopy(old), [(torch.randint(1, 30, (3 + i % 9,)), i % 3) for i in range(200)]
    new.classifier.bias.data[1] += 1

    def collate(items):
        ids = nn.utils.rnn.pad_sequence([text for text, _ in items], batch_first=True)
        labels = torch.tensor([label for _, label in items])
        return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels})

    actual = report_of(old, new, D.DataLoader(texts, 16, collate_fn=collate)).actual
    truth = [sum(int(m.eval()(text[None]).logits.argmax() == y) for text, y in texts) / 200 for m in (old, new)]
    assert [actual.before, actual.after] == pytest.approx(truth)


class Stream(D.IterableDataset):
    def __iter__(self):
        return iter(DATA)


@pytest.mark.parametrize(
    ("past", "message"),
    [
        ({}, "empty"),
        (D.Subset(DATA, []), "empty"),
        (Stream(), "IterableDataset"),
        (D.DataLoader(Stream()), "IterableDataset"),
        ([DATA, DATA], "mapping of names"),
        (D.TensorDataset(X, Y + 1), "label 4, outside the logits' range"),
        (D.TensorDataset(X, Y.index_put((torch.tensor([77]),), torch.tensor(-1))), "label -1,"),
        (D.TensorDataset(X, 0 * Y - 100), "No sample of the past has a label"),
        (D.TensorDataset(X, Y, Y), "Pass predict="),
        ([{"x": x, "y": y} for x, y in DATA], r"keys \['x', 'y'\]"),
        (D.TensorDataset(X, (X[:, :4] > 0).float()), "Multi-label"),
        (D.TensorDataset(X, X[:, 0]), "Regression"),
        (D.TensorDataset(X.view(-1, 3, 8), Y.view(-1, 3)), "Per-token"),
        (Items(DATA, lambda x: x + 0.01 * torch.randn(8)), "random augmentation"),
        (D.DataLoader(DATA, sampler=D.RandomSampler(DATA, replacement=True)), "other samples on each pass"),
    ],
)
def test_a_past_that_cannot_be_measured_is_refused(past, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PastAccuracy(past).prepare(network())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Module(), "no forward"),
        (nn.LazyLinear(4), "lazy layers"),
        (Then(network(), lambda z: z - z.mean(0)), "others in its batch"),
        (Then(network(), lambda z: z.argmax(1)), "margins need its logits"),
    ],
)
def test_a_model_that_cannot_be_measured_is_refused(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PastAccuracy(DATA).prepare(model)


def test_a_grown_head_is_measured_and_named():
    engine = PastAccuracy(DATA)
    engine.prepare(network(classes=6))
    for verb in (engine.estimate, engine.verify):
        assert "2.bias was (6,) and is now (10,)" in verb(network(classes=10)).reason
    assert_true_change(engine.report, network(classes=6), network(classes=10))
    engine.prepare(old := network(classes=10))
    assert_true_change(engine.verify(new := updated(old)), old, new)


def test_a_class_with_no_sample_is_absent():
    old = network()
    report = report_of(old, updated(old), D.TensorDataset(X[Y != 2], Y[Y != 2]))
    assert report.ef.keys() == report.estimated.per_class.keys() == report.actual.per_class.keys() == {0, 1, 3}
    assert Report.from_dict(json.loads(report.to_json())) == report


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_of_100000_samples(dtype):
    old, data = network().to(dtype), blobs(100_000)
    new = updated(old, lr=0.1)
    half = D.TensorDataset(data.tensors[0].to(dtype), data.tensors[1])
    report = report_of(old, new, D.DataLoader(half, 20_000), method="gradsum")
    assert_true_change(report, old, new, data)
    full = report_of(old.float(), new.float(), D.DataLoader(data, 20_000), method="gradsum")
    assert report.ef == pytest.approx(full.ef, abs=0.03 * max(map(abs, full.ef.values())))


def test_estimating_needs_a_baseline():
    with pytest.raises(RuntimeError, match="prepare"):
        PastAccuracy(DATA).estimate(network())
