"""Real processes on gloo."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_pastacc import PastAccuracyMonitor
from tests.kit import ROOT, Model, accuracy, blobs, fit, python
from tests.plugin.two_ranks import CASES, STRATEGIES


def on_two_nodes(script, **settings):
    launch = f"-m torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={find_free_network_port()}"

    def node(rank):
        return python(*launch.split(), f"--node-rank={rank}", ROOT / "tests/plugin" / script, **settings)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(node, (0, 1)))


def test_a_failure_inside_a_sharded_model_hangs_no_rank():
    first, second = on_two_nodes("failing_shard.py", check=False)
    assert first.returncode
    assert "\nPastAccuracyMonitor: rank 1 failed inside the sharded model with OutOfMemoryError" in second.stderr


def test_ddp_and_both_fsdps_on_two_nodes():
    on_two_nodes("two_ranks.py")
    for rank in (0, 1):
        results = json.loads(Path(f"rank{rank}.json").read_text())
        assert len(results) == len(STRATEGIES) * len(CASES)
        assert not (failed := [f"{name}\n{text}" for name, text in results.items() if text != "passed"]), "\n".join(
            failed
        )


@pytest.mark.parametrize("dirpath", [None, "state"])
def test_the_parent_has_the_report_after_ddp_spawn(dirpath):
    model, past = Model(), blobs(301)
    monitor = PastAccuracyMonitor(past, dirpath=dirpath)
    fit(model, monitor)
    before = accuracy(model, past)
    fit(model, monitor, strategy="ddp_spawn", devices=2)
    assert [report.update for report in monitor.history] == [1, 2]
    assert (monitor.report.actual.before, monitor.report.actual.after) == pytest.approx((before, accuracy(model, past)))
    model.evaluated = 0
    monitor.prepare(model)
    assert model.evaluated == 128


@pytest.mark.gpu
def test_on_every_gpu():
    model, past = Model(), blobs(301)
    fit(model, monitor := PastAccuracyMonitor(past), strategy="ddp_spawn", accelerator="cuda", devices=-1)
    assert monitor.report.actual.after == pytest.approx(accuracy(model, past), abs=0.01)
