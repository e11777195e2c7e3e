"""Updates with less than a full pass each, beside a panel that costs as much. Run it on a quiet machine.

DATA_ROOT=data python -m benchmarks.tolerance OUT

A panel is one fixed random subset of the past, which is tested after each update.
"""

import argparse
import json
import tempfile
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from sklearn.metrics import r2_score

from benchmarks.shifted import deployed, past, update
from benchmarks.speed import loaded, right, watched
from benchmarks.timing import full_test
from lightning_pastacc import PastAccuracy, PastAccuracyMonitor, Probe
from lightning_pastacc.core.sampling.totals import TAIL, reach_of
from lightning_pastacc.experiments.cli import quiet_lightning

PANELS = 20
TOLERANCE = 0.0005
# By name: (the method, verify_every, the most updates that it is run for).
SETTINGS = {
    "tolerance 0.05 points": (Probe(tolerance=TOLERANCE), 0, None),
    "tolerance 0.2 points": (Probe(tolerance=0.002), 0, None),
    "tolerance 0.5 points": (Probe(tolerance=0.005), 0, None),
    "budget 2,000": (Probe(), 0, None),
    "budget 8,000": (Probe(8000), 0, None),
    "verify_every=50": (Probe(), 50, None),
    "verify_every=10": (Probe(), 10, 50),
    "verify_every=3": (Probe(), 3, 12),
}


def panel_rmse(flips, tests):
    """Of panels that take so many tests, on these updates."""
    rng = np.random.default_rng(0)
    size = flips.shape[1]
    panels = (rng.choice(size, int(min(tests, 1) * size), replace=False) for _ in range(PANELS))
    return np.sqrt(np.mean([(flips[:, panel].mean(1) - flips.mean(1)) ** 2 for panel in panels]))


def scored(reports, tests, flips, labels):
    """`tests` is each update's work, and `flips` has -1, 0 or 1 for each update and sample. Errors are in points."""
    changes = [report.estimated for report in reports]
    errors = 100 * (np.array([change.delta for change in changes]) - flips.mean(1))
    by_class = [np.bincount(labels, flip) / np.bincount(labels) for flip in flips]
    return {
        "updates": len(reports),
        "flipped, %": 100 * np.abs(flips).mean(),
        "most flipped, %": 100 * np.abs(flips).mean(1).max(),
        "tests": tests.mean(),
        "tests by third": " ".join(f"{part.mean():.3f}" for part in np.array_split(tests, 3)),
        "probed": np.mean([report.samples for report in reports]) / len(labels),
        "half-width": 50 * np.mean([change.high - change.low for change in changes]),
        "held": np.mean([change.covers(flip.mean()) for change, flip in zip(changes, flips)]),
        "RMSE": np.sqrt(np.mean(errors**2)),
        "panel RMSE": 100 * panel_rmse(flips, tests.mean()),
        "summed error": errors.sum(),
        "class R²": r2_score(by_class, [[part.delta for part in change.per_class.values()] for change in changes]),
    }


def line_of_updates(size, updates, lr, names):
    """Each setting watches the same updates of the MLP, with a dirpath."""
    loader = past(size)
    model = deployed("mlp", lr)
    labels = np.concatenate([y for _, y in loaded(size)])
    was = right(model, loaded(size))
    flips = []
    tests = []
    work = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        monitors = {}
        for number, name in enumerate(names):
            method, every, _ = SETTINGS[name]
            monitors[name] = PastAccuracyMonitor(
                loader, method=method, verify_every=every, dirpath=f"{folder}/{number}"
            )
            monitors[name].prepare(model)
        for seed in range(1, 1 + updates):
            for name in (name for name in names if seed <= (SETTINGS[name][2] or updates)):
                work[name].append(watched("mlp", monitors[name], seed, deepcopy(model)).work)
            now = right(update(model, seed), loaded(size))
            flips.append((now - was).astype(np.int8))
            was = now
            if seed % 20 == 1:
                tests.append(full_test(model, loader))
        for name, seconds in work.items():
            own = np.stack(flips[: len(seconds)])
            yield {"setting": name, **scored(monitors[name].history, np.array(seconds) / np.mean(tests), own, labels)}


def subsample_needed(flip):
    """The size at which a random subsample's interval, by the probe's formula, is as narrow as the tolerance."""
    size = len(flip)

    def excess(samples):
        others = size / samples - 1
        return reach_of(size * others * flip.var(), np.array(others), TAIL) - TOLERANCE * size

    return brentq(excess, 1, size)


def fresh(size, candidates=6):
    """The samples that the tolerance takes right after a full pass."""
    engine = PastAccuracy(past(size), method=Probe(tolerance=TOLERANCE))
    engine.prepare(deployed("mlp"))
    was = right(deployed("mlp"), loaded(size))
    news = [update(deployed("mlp", 6e-5), seed) for seed in range(1, 1 + candidates)]
    flips = [right(new, loaded(size)) - was for new in news]
    probe = np.mean([engine.estimate(new).samples for new in news])
    subsample = np.mean([subsample_needed(flip) for flip in flips])
    loaded.cache_clear()
    yield {"samples": size, "flipped, %": 100 * np.mean(np.abs(flips)), "probe": probe, "subsample": subsample}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a part that this folder already holds is not run again")
    parser.add_argument("--size", type=int, default=400_000)
    parser.add_argument("--updates", type=int, default=100)
    args = parser.parse_args()
    quiet_lightning()
    args.out.mkdir(parents=True, exist_ok=True)
    parts = {
        "usual": line_of_updates(args.size, args.updates, 1e-4, list(SETTINGS)),
        "harsher": line_of_updates(args.size, args.updates, 1.7e-4, list(SETTINGS)[:1]),
        "fresh": (row for size in (args.size, 1_000_000) for row in fresh(size)),
    }
    for part, rows in parts.items():
        if not (file := args.out / f"{part}.json").exists():
            file.write_text(json.dumps(list(rows)))
        table = pd.DataFrame(json.loads(file.read_text())).to_markdown(index=False, floatfmt=".4g")
        print(f"\n{part}\n\n{table}", flush=True)
