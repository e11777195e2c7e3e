"""Run by torchrun on two ranks. Each case compares the shared work with one process's, on the same weights."""

import json
import traceback
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import TensorDataset

from lightning_pastacc import Gate, GradSum, PastAccuracy, PastAccuracyMonitor, Probe
from lightning_pastacc.core.models.module import ModuleModel
from lightning_pastacc.plugin import distributed
from lightning_pastacc.plugin.strategies import model_for
from tests.devices.test_devices import Limited
from tests.kit import Items, Model, accuracy, blobs, fit, mislabelled, network, same

X, Y = blobs(601).tensors
ODD = TensorDataset(X, torch.cat([torch.tensor([3]), Y[1:] % 3]))  # class 3 has one sample, so one rank lacks it


class CpuFSDP(FSDPStrategy):
    """Lightning and torch want an accelerator for FSDP, which runs on gloo all the same."""

    def _setup_model(self, model):
        if any(isinstance(layer, FullyShardedDataParallel) for layer in model.modules()):
            return super()._setup_model(model)  # which leaves the root as it is
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Sharded(Model):
    def configure_model(self):
        if isinstance(self.trainer.strategy, CpuFSDP) and "auto_wrap_policy" not in self.trainer.strategy.kwargs:
            self.net = FullyShardedDataParallel(self.net, device_id=torch.device("cpu"), use_orig_params=True)
        if self.device_mesh is not None:
            fully_shard(self.net[0], mesh=self.device_mesh["data_parallel"])
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp": lambda: CpuFSDP(auto_wrap_policy={torch.nn.Linear}),
    "fsdp by hand": CpuFSDP,
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
}
if not hasattr(torch.cpu.Stream, "record_event"):  # an older torch, whose FSDP2 needs a GPU
    del STRATEGIES["fsdp2"]


def train(strategy, *callbacks, start=None, **settings):
    """A plain copy of this rank's trained model."""
    model, plain = Sharded(network(norm=True)), Model(network(norm=True))
    model.load_state_dict((start or plain).state_dict())
    torch.manual_seed(0)
    made = fit(model, *callbacks, strategy=STRATEGIES[strategy](), devices=1, num_nodes=2, **settings)
    ModuleModel(plain).load(model_for(made, model, fitting=True).snapshot())
    return plain


def on_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def of_rank_zero(model):
    model.load_state_dict(on_both(model.state_dict())[0])
    return model


def alone(old, new, past, method):
    engine = PastAccuracy(past, method=method)
    engine.prepare(old)
    engine.estimate(new)
    return engine.verify(new)


def matches_one_process(strategy):
    for past, method in ((ODD, "gradsum"), (ODD, Probe(100)), (TensorDataset(X[:1], Y[:1]), "gradsum")):
        monitor = PastAccuracyMonitor(past, method=method, gate=Gate(0.3))
        new = of_rank_zero(train(strategy, monitor))
        report, expected = monitor.report, alone(Model(network(norm=True)), new, past, method)
        assert report.actual == expected.actual
        assert report.ef == pytest.approx(expected.ef, rel=1e-3, abs=1e-5)
        assert on_both((report.verdict, report.estimated)) == [(report.verdict, report.estimated)] * 2


def sketches(strategy):
    monitor = PastAccuracyMonitor(ODD, method=GradSum(max_bytes=3000))
    new = of_rank_zero(train(strategy, monitor))
    dense = alone(Model(network(norm=True)), new, ODD, "gradsum").ef
    assert monitor.report.ef == pytest.approx(dense, abs=0.3 * max(map(abs, dense.values())))


def shares_the_last_layers_features_and_a_tolerance(strategy):
    past = blobs(3001)
    with patch("lightning_pastacc.core.methods.scope.MAX_VALUES", 0):
        monitor = PastAccuracyMonitor(past, method=Probe(100, tolerance=0.002), verify_every=0)
        first = of_rank_zero(train(strategy, monitor))
        expected = alone(Model(network(norm=True)), first, past, Probe(100))
        assert (monitor.report.ef_scope, monitor.report.ef) == ("last layer", pytest.approx(expected.ef, rel=0.01))
        second = of_rank_zero(train(strategy, monitor, start=first))
    assert on_both(monitor.report.estimated) == [monitor.report.estimated] * 2
    assert monitor.report.estimated.delta == pytest.approx(accuracy(second, past) - accuracy(first, past), abs=0.004)


def leaves_training_unchanged(strategy):
    monitor = PastAccuracyMonitor(ODD, method=Probe(100), every_n_train_steps=1, verify_every=0)
    monitor.prepare(Model(network(seed=3, norm=True)))  # an older baseline, so that weights get swapped
    assert same(train(strategy, monitor, max_epochs=2).state_dict(), train(strategy, max_epochs=2).state_dict())
    assert monitor.report.estimated.before is None


def rolls_back(strategy):
    monitor = PastAccuracyMonitor(ODD, gate=Gate(0.01, rollback=True))
    model = train(strategy, monitor, data=mislabelled(blobs(200)))
    assert same(model.state_dict(), Model(network(norm=True)).state_dict())


def shares_state_with_one_process(strategy):
    model, pasts = Model(network(norm=True)), {"a": ODD}
    if dist.get_rank() == 0:
        PastAccuracy(pasts, method="gradsum", dirpath=strategy).prepare(model)
    for day in range(3):
        pasts[f"day {day}"] = blobs(31, day)
        monitor = PastAccuracyMonitor(pasts, method="gradsum", dirpath=strategy)
        old, model = model, of_rank_zero(train(strategy, monitor, start=model))
    assert monitor.report.ef == pytest.approx(alone(old, model, pasts, "gradsum").ef, rel=1e-3)
    stored = PastAccuracy(pasts, dirpath=strategy)
    assert [report.actual for report in stored.history] == [report.actual for report in monitor.history]
    assert stored.report.actual.per_dataset["a"].after == pytest.approx(accuracy(model, ODD))


def survives_trouble_on_one_rank(strategy):
    failing = []

    def load(x):
        if failing and dist.get_rank() == 1:
            raise OSError("unreadable")
        return x

    monitor = PastAccuracyMonitor(Items(ODD, load), method=Probe(100), on_estimate=failing.append)
    with pytest.warns(UserWarning, match="The full pass failed.*unreadable"):
        train(strategy, monitor)
    assert monitor.report.estimated is not None
    with pytest.raises((OSError, RuntimeError), match="unreadable"):
        train(strategy, monitor)


def goes_on_without_ef_if_one_rank_has_no_room(strategy):
    if strategy == "ddp":
        model = Limited(room=(1000, 0)[dist.get_rank()])
        fit(model, monitor := PastAccuracyMonitor(ODD), strategy="ddp", devices=1, num_nodes=2)
        assert "memory ran out" in monitor.report.reason
        assert monitor.report.actual.after == pytest.approx(accuracy(model, ODD))


def names_the_cause_of_a_refusal(strategy):
    with pytest.raises(TypeError, match="Pass predict="):
        train(strategy, PastAccuracyMonitor(TensorDataset(X, Y, Y)))


def broadcasts_in_pieces(strategy):
    with patch.object(distributed, "PIECE", 1000), patch.object(dist, "broadcast", wraps=dist.broadcast) as sent:
        received = distributed.ProcessGroup(torch.device("cpu"), False).broadcast(X + dist.get_rank())
    assert torch.equal(received, X)
    assert max(call.args[0].numel() for call in sent.call_args_list) == 1000


CASES = [
    goes_on_without_ef_if_one_rank_has_no_room,
    broadcasts_in_pieces,
    names_the_cause_of_a_refusal,
    matches_one_process,
    sketches,
    shares_the_last_layers_features_and_a_tolerance,
    leaves_training_unchanged,
    rolls_back,
    shares_state_with_one_process,
    survives_trouble_on_one_rank,
]

if __name__ == "__main__":
    warnings.filterwarnings("error", "PastAccuracyMonitor")
    dist.init_process_group("gloo")
    results = {}
    for name in STRATEGIES:
        for case in CASES:
            try:
                case(name)
                results[f"{name} {case.__name__}"] = "passed"
            except Exception:
                results[f"{name} {case.__name__}"] = traceback.format_exc()
                traceback.print_exc()
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
