"""All that an update costs with the defaults, on pretrained models, beside `trainer.test` and the rivals.

DATA_ROOT=data python -m benchmarks.cost OUT

Run it on a quiet Linux machine. Each model gets a process of its own, and one that OUT holds is not run again.
"""

import argparse
import gc
import json
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, Subset

from benchmarks.pretrained import BATCH, MODELS, fit
from benchmarks.timing import Stopwatch, full_test, timed
from lightning_pastacc import Gate, PastAccuracy, PastAccuracyMonitor, Probe
from lightning_pastacc.experiments.cli import quiet_lightning

UPDATE = 256  # samples
MB = 10**6


def peak_memory():
    """The most bytes that the process has held since the last call."""
    peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    Path("/proc/self/clear_refs").write_text("5")
    return peak


@torch.no_grad()
def bare_subsample(model, past):
    """Load and run as many random samples as the probe's budget, and do nothing else."""
    rows = np.sort(np.random.default_rng(0).choice(len(past.dataset), Probe.budget, replace=False)).tolist()
    modes = {layer: layer.training for layer in model.modules()}
    for batch in DataLoader(Subset(past.dataset, rows), BATCH, collate_fn=past.collate_fn):
        model.eval().logits_and_labels(batch)
    for layer, training in modes.items():
        layer.training = training


def measure(name, size):
    """Three updates with the callback, each with a monitor of its own as in a nightly job. Then one with the engine."""
    quiet_lightning()
    torch.manual_seed(0)
    build, data = MODELS[name]
    model = build()
    past = data(size, 0)
    trained, frozen = (sum(p.nbytes for p in model.parameters() if p.requires_grad == it) for it in (True, False))
    peak_memory()
    for seed in (2, 3, 4):
        fit(model, data(UPDATE, seed))
        gc.collect()  # the last Trainer, with its optimiser
    tests = [full_test(model, past)]
    without = peak_memory()

    watches = []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as logs:
        settings = {"dirpath": folder, "gate": Gate(max_drop=0.1)}
        for seed in (5, 6, 7):
            watches.append(Stopwatch())
            monitor = PastAccuracyMonitor(past, on_estimate=watches[-1], **settings)
            fit(model, data(UPDATE, seed), watches[-1], monitor, logger=TensorBoardLogger(logs))
            reports = monitor.history
            del monitor
            gc.collect()
        more_memory = peak_memory() - without
        stored = sum(file.stat().st_size for file in Path(folder).rglob("*.*"))
        bare = timed(lambda: bare_subsample(model, past))
        tests.append(full_test(model, past))

        fit(model, data(UPDATE, 8))
        engine = PastAccuracy(past, **settings)
        engine_work = timed(lambda: (engine.estimate(model), engine.verify(model)))
        tests.append(full_test(model, past))

    test = mean(tests)
    return {
        "model": name,
        "samples": size,
        "test, s": test,
        "first update": watches[0].work / test,
        "later updates": mean(watch.work for watch in watches[1:]) / test,
        "engine": engine_work / test,
        "answer, s": mean(watch.wait for watch in watches),
        "subsample, s": bare,
        "EF": reports[-1].ef_scope,
        "trained, MB": trained / MB,
        "frozen, MB": frozen / MB,
        "more memory, MB": more_memory / MB,
        "folder, MB": stored / MB,
        "flipped, %": 100 * mean(report.actual.broken + report.actual.fixed for report in reports),
        "tests' spread": max(tests) / min(tests) - 1,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, default=4000)
    parser.add_argument("--only", default="", help="a part of the models' names")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in (name for name in MODELS if args.only in name):
        if not (file := args.out / f"{name}, {args.size} samples.json").exists():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                file.write_text(json.dumps(process.submit(measure, name, args.size).result()))
        rows.append(json.loads(file.read_text()))
    print(pd.DataFrame(rows).to_markdown(index=False, floatfmt=".3g"))
