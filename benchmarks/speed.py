"""Every interface beside `trainer.test` and a paired random subsample, in one run, on a quiet machine.

DATA_ROOT=data python -m benchmarks.speed OUT
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, Subset

from benchmarks.shifted import BATCH, deployed, past, update
from benchmarks.timing import Stopwatch, full_test, timed
from lightning_pastacc import PastAccuracy, PastAccuracyMonitor, Probe
from lightning_pastacc.experiments.cli import quiet_lightning
from lightning_pastacc.reporting.runs import Run

REPEATS = 7


@torch.no_grad()
def right(model, batches):
    model.eval()
    found = torch.cat([model(x).argmax(1) == y for x, y in batches])
    model.train()
    return found.numpy().astype(float)


@cache
def loaded(size):
    """The past's batches, kept for the true changes that estimates are scored on. Nothing timed uses them."""
    return list(past(size))


def time_subsample(model, loader, size, repeats=REPEATS):
    """A bare load and forward: all that a random subsample costs, once the old results are stored."""
    rng = np.random.default_rng(0)

    def work():
        rows = np.sort(rng.choice(len(loader.dataset), size, False)).tolist()
        right(model, DataLoader(Subset(loader.dataset, rows), BATCH, num_workers=loader.num_workers))

    return timed(work, repeats)


def watched(name, monitor, seed, model=None):
    """One update, logged to TensorBoard as by a default Trainer."""
    monitor.on_estimate = watch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        update(model or deployed(name), seed, watch, monitor, logger=TensorBoardLogger(folder))
    return watch


def with_history(name, method, loader, folder):
    """A monitor with 100 verified updates behind it. They ran on the past's first 500 samples."""
    engine, model = PastAccuracy(past(500), method=method, dirpath=folder), deployed(name)
    engine.prepare(model)
    for seed in range(100):
        engine.verify(update(model, 100 + seed))
    return PastAccuracyMonitor(loader, method=method, dirpath=folder, verify_every=0)


def interfaces(name, size, on_disk, folder):
    """The rivals, then the probe through the callback and through the engine."""
    loader = past(size, on_disk)
    new = update(deployed(name), 1)
    row = {"model": name, "samples": size}
    row["test"] = full_test(new, loader, 3 if size < 500_000 else 1)
    row["subsample"] = time_subsample(new, loader, 2000)
    monitor = PastAccuracyMonitor(loader, verify_every=0, dirpath=folder)
    row["probe"] = median(watched(name, monitor, seed).wait for seed in range(REPEATS))
    row["engine"] = timed(lambda: monitor.engine.estimate(new), REPEATS)
    if on_disk:
        engine = PastAccuracy(past(size, on_disk, persistent_workers=True), dirpath=folder)
        row["engine, persistent workers"] = timed(lambda: engine.estimate(new), REPEATS)
    monitor.verify_every = 1
    row["all work"] = watched(name, monitor, 1).work
    return row


def in_memory(sizes):
    for name in ("mlp", "cnn"):
        with tempfile.TemporaryDirectory() as folder:
            weights_only = {m: with_history(name, m, past(500), f"{folder}/{m}") for m in ("boundary", "gradsum")}
            for size in sizes:
                row = interfaces(name, size, False, f"{folder}/probe {size}")
                for method in weights_only:
                    settings = {"method": method, "dirpath": f"{folder}/{method}", "verify_every": 0}
                    monitor = PastAccuracyMonitor(past(size), **settings)
                    row[method] = median(watched(name, monitor, seed).wait for seed in range(REPEATS))
                    if method == "gradsum" and size == sizes[len(sizes) // 2]:
                        row["gradsum pass"] = timed(partial(monitor.verify, update(deployed(name), 1)))
                yield row


def on_files(sizes):
    # Python does this for a script. Under `python -m`, each worker would import torch anew.
    multiprocessing.set_forkserver_preload(["benchmarks.timing", "lightning_pastacc.experiments.cli"])
    for name in ("mlp", "cnn"):
        with tempfile.TemporaryDirectory() as folder:
            yield interfaces(name, sizes[-1], True, folder)


def error_against_time(sizes, candidates=6, draws=10):
    """Each method's RMSE and time on the same updates of one deployed MLP."""
    size = sizes[-1]
    loader, old = past(size), deployed("mlp")
    news = [update(deployed("mlp", 6e-5), seed) for seed in range(1, 1 + candidates)]
    was = right(old, loaded(size))
    flips, rng = [right(new, loaded(size)) - was for new in news], np.random.default_rng(0)
    common = {"flipped": float(np.mean(np.abs(flips)))}

    def row(method, seconds, estimates, **more):
        errors = [estimate - flip.mean() for flip, own in zip(flips, estimates) for estimate in own]
        return {
            "method": method,
            "seconds": seconds,
            "rmse": float(np.sqrt(np.mean(np.square(errors)))),
            **common,
            **more,
        }

    yield row("no change", 0, [[0]] * candidates)
    yield row("trainer.test", full_test(news[0], loader), [[flip.mean()] for flip in flips])
    for n in (n for n in (500, 2000, 8000, 32_000, 128_000) if n < size):
        estimates = [[flip[rng.choice(size, n, False)].mean() for _ in range(100)] for flip in flips]
        yield row("subsample", time_subsample(news[0], loader, n, 3), estimates, samples=n)
    with tempfile.TemporaryDirectory() as folder:
        for budget in (500, 2000, 8000):
            engine = PastAccuracy(loader, method=Probe(budget), dirpath=f"{folder}/probe")
            engine.prepare(old)
            reports = [[engine.estimate(new) for _ in range(draws * (4 if budget == 2000 else 1))] for new in news]
            seconds = median(report.timings["estimate"] for own in reports for report in own)
            yield row("probe", seconds, [[r.estimated.delta for r in own] for own in reports], samples=budget)
        for method in ("boundary", "gradsum"):
            monitor = with_history("mlp", method, loader, f"{folder}/{method}")
            monitor.prepare(old)
            reports = [monitor.estimate(new) for new in news]
            yield row(method, median(r.timings["estimate"] for r in reports), [[r.estimated.delta] for r in reports])


def commands(sizes):
    loaded.cache_clear()
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            data = [
                "data._target_=benchmarks.shifted.train_and_past",
                f"+data.size={size}",
                "budget=2000",
                "fine_tune.lr=1e-4",
            ]
            run = ["experiments.cli", *data, "updates=5", "initial.epochs=3", "trainer=cpu", f"hydra.run.dir={folder}"]
            row = {"samples": size}
            for name, (module, *arguments) in (("pastacc", run), ("pastacc-report", ["reporting.cli", folder])):
                command = [sys.executable, "-m", f"lightning_pastacc.{module}", *arguments]
                row[name] = timed(lambda: subprocess.run(command, check=True, capture_output=True))  # noqa: B023
            result = Run.load(Path(folder) / "run.json")
            yield {**row, "its estimate": result.scores["probe"]["seconds"], "its test": result.test_seconds[5]}


def draw(tables, file):
    figure = Figure((10, 3.8), layout="constrained")
    left, right_axes = figure.subplots(1, 2)
    table = tables["in_memory"].query("model == 'cnn'")
    styles = {"trainer.test": "ks-", "subsample": "C1^--", "probe": "C0o-", "boundary": "C2D-", "gradsum": "C3v-"}
    for method, style in styles.items():
        left.loglog(table.samples, table[method.removeprefix("trainer.")], style, label=method)
        own = tables["error_against_time"].query("method == @method")
        if method == "trainer.test":
            right_axes.axvline(own.seconds.item(), color="k")
        else:
            right_axes.loglog(own.seconds, 100 * own.rmse, style)
    unchanged = tables["error_against_time"].query("method == 'no change'").rmse.item()
    right_axes.axhline(100 * unchanged, color="grey", linestyle=":", label="no change")
    left.set(xlabel="past samples", ylabel="seconds to the answer", title="CNN")
    right_axes.set(
        xlabel="seconds to the answer", ylabel="RMSE, points", title=f"MLP, {table.samples.max():,} past samples"
    )
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (in_memory, on_files, error_against_time, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a part that this folder already holds is not run again")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    quiet_lightning()
    args.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in args.only:
        if not (file := args.out / f"{name}.json").exists():
            rows = []
            for measured in parts[name](args.sizes):
                print(measured, file=sys.stderr, flush=True)
                rows.append(measured)
            file.write_text(json.dumps(rows))
        results[name] = pd.DataFrame(json.loads(file.read_text()))
        print(f"\n{name}\n\n{results[name].to_markdown(index=False, floatfmt='.4g')}", flush=True)
    if {"in_memory", "error_against_time"} <= results.keys():
        draw(results, args.out / "speed.png")
