"""Loaders as people have them: each sample counts once, and is read as its own loader would read it."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch.utils import data as D

from lightning_pastacc import PastAccuracy, PastAccuracyMonitor, Probe
from tests.core.test_inputs import DATA, Then, X, Y, assert_true_change, report_of
from tests.kit import Items, Model, accuracy, fit, network, python, updated

OLD = network()
NEW = updated(OLD)


class Subclass(D.DistributedSampler):
    pass


class EvenOnly(D.DistributedSampler):
    def __iter__(self):
        return iter(range(0, 600, 2)[self.rank :: self.num_replicas])


class Unrelated:
    """As in timm, it has no base class."""

    num_replicas = 2
    rank = 1

    def __iter__(self):
        return iter(range(self.rank, 600, self.num_replicas))


class Batches(D.BatchSampler):
    pass


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"sampler": Subclass(DATA, 2, 1)}, slice(None)),
        ({"sampler": Subclass(DATA, 7, 3, drop_last=True)}, slice(None)),
        ({"sampler": UnrepeatedDistributedSampler(DATA, 7, 0)}, slice(None)),
        ({"sampler": Unrelated()}, slice(None)),
        ({"sampler": EvenOnly(DATA, 2, 0)}, slice(0, 600, 2)),
        ({"sampler": DistributedSamplerWrapper(D.SubsetRandomSampler(range(5, 500)), 2, 0)}, slice(5, 500)),
        ({"batch_sampler": Batches(Subclass(DATA, 2, 0), 50, False), "batch_size": 1}, slice(None)),
    ],
    ids=["subclass", "drop_last", "unrepeated", "unrelated", "subset", "wrapper", "batches"],
)
def test_a_distributed_sampler_stands_for_all_its_ranks(settings, rows):
    report = report_of(OLD, NEW, D.DataLoader(DATA, **{"batch_size": 50, **settings}))
    assert_true_change(report, OLD, NEW, D.TensorDataset(X[rows], Y[rows]))


def test_one_that_has_fixed_its_share_is_refused():
    class Fixed(Unrelated):
        def __iter__(self):
            return iter(range(300))

    with pytest.raises(ValueError, match="only this rank's share"):
        PastAccuracy(D.DataLoader(DATA, sampler=Fixed()))


class MainOnly(Items):
    """Like an open database connection, it can neither be pickled nor used after a fork."""

    def __init__(self, data):
        super().__init__(data)
        self.lock = threading.Lock()

    def __getitem__(self, index):
        assert D.get_worker_info() is None
        return super().__getitem__(index)


def test_spawned_workers_get_only_their_own_data_set():
    used = D.DataLoader(
        D.Subset(DATA, range(300)), 50, num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
    )
    assert len(list(used)) == 6
    engine = PastAccuracy({"workers": used, "main": D.DataLoader(MainOnly(D.Subset(DATA, range(300, 600))), 50)})
    engine.prepare(OLD)
    assert engine.ledger.state.versions.popitem()[1].evaluation.scores.right.mean() == pytest.approx(
        accuracy(OLD, DATA)
    )


WORKERS_IMPORTS = """
import torch
from lightning_pastacc import PastAccuracy, PastAccuracyMonitor
from light import Light

PastAccuracy(torch.utils.data.DataLoader(Light(), 4, num_workers=1)).prepare(torch.nn.Linear(2, 2))
"""
LIGHT = """
import sys, torch

class Light(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            print("a worker has", {"lightning", "scipy"} & set(sys.modules), flush=True)
        return torch.ones(2), index % 2
"""


def test_workers_import_neither_lightning_nor_scipy():
    Path("light.py").write_text(LIGHT)
    assert set(python("-c", WORKERS_IMPORTS).stdout.splitlines()) == {"a worker has set()"}


class Collating(D.Dataset):
    def __init__(self, rows, form):
        self.x = X[rows]
        self.y = Y[rows]
        self.form = form

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]

    def __getitems__(self, indices):
        return self.form(self.x[indices], self.y[indices])


def as_is(batch):
    return batch


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, y: [x, y], lambda x, y: {"input": x, "label": y}])
@pytest.mark.parametrize("batch_size", [2, 64])
def test_data_sets_that_collate_by_themselves(form, batch_size):
    halves = {"a": slice(300), "b": slice(300, 600)}
    past = {name: D.DataLoader(Collating(rows, form), batch_size, collate_fn=as_is) for name, rows in halves.items()}
    assert_true_change(report_of(OLD, NEW, past), OLD, NEW)


@pytest.mark.parametrize("method", [Probe(100, draws=5), "gradsum"])
@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_no_batch_has_one_sample_unless_the_loaders_do(method, batch_size):
    sizes = set()

    def noting(net):
        return Then(net, lambda logits: sizes.add(len(logits)) or logits)

    past = {"odd": D.Subset(DATA, range(599)), "one": Items(D.Subset(DATA, [599]))}
    past = {name: D.DataLoader(part, batch_size) for name, part in past.items()}
    assert_true_change(report_of(noting(OLD), noting(NEW), past, method=method), OLD, NEW)
    assert min(batch_size, 2) == min(sizes) <= max(sizes) <= batch_size


def test_an_idle_worker_may_die():
    others = set(multiprocessing.active_children())

    class Kill(pl.Callback):
        def on_train_epoch_start(self, *_):
            worker = (set(multiprocessing.active_children()) - others).pop()
            os.kill(worker.pid, signal.SIGKILL)
            worker.join()
            time.sleep(0.1)  # for the signal that tells of it

    model = Model()
    fit(model, Kill(), monitor := PastAccuracyMonitor(D.DataLoader(Items(DATA), 64, num_workers=2)))
    assert monitor.report.actual.after == pytest.approx(accuracy(model, DATA))


@pytest.mark.parametrize("persistent", [False, True])
def test_only_persistent_workers_serve_a_later_estimate_and_none_a_later_full_pass(persistent):
    others = set(multiprocessing.active_children())
    data = Items(DATA)
    engine = PastAccuracy(D.DataLoader(data, 100, num_workers=1, persistent_workers=persistent), method=Probe(100))
    model = network()
    engine.prepare(model)
    workers = set(multiprocessing.active_children()) - others
    engine.estimate(model)
    assert set(multiprocessing.active_children()) - others == workers
    assert len(workers) == persistent
    data.transform = torch.neg
    assert engine.verify(model).actual.delta < -0.3
    del engine
    gc.collect()
    assert set(multiprocessing.active_children()) <= others
