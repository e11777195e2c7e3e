"""Every method and rival on the same training runs: the paper's six, then drift, streams and what was held out.

python -m benchmarks.accuracy OUT --data-root data

Runs that OUT already holds are kept, so several calls with --only can share the work. The three streams are CSV
files in DATA_ROOT/streams; one that is not there is left out.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import pandas as pd
from scipy.stats import binom

from lightning_pastacc.reporting.runs import find_runs

LARGE = "experiment=compare data=fashion_mnist past=50000 updates=50 draws=17"
SCENARIOS = {
    "paper": "-m experiment=paper",
    "large": f"{LARGE} model=mlp",
    "rotation": f"{LARGE} model=cnn drift=rotation fine_tune.lr=2e-4",
    "batchnorm": f"{LARGE} model=cnn_bn drift=contrast",
    "noise": f"{LARGE} model=mlp drift=noise",
    "skew": f"{LARGE} model=mlp drift=skew",
    "mislabelled": f"{LARGE} model=mlp drift=mislabelled",
    "harsh": f"{LARGE} model=mlp drift=mislabelled fine_tune.lr=4e-4",
    **dict.fromkeys(("electricity", "weather", "insects"), "experiment=compare data=csv"),
    "gru": "experiment=compare data=fashion_mnist model=gru updates=50 draws=17",
}
PAPER = [0.742, 0.512, 0.634, 0.585, 0.593, 0.262]  # its Table 1, in the order of the sweep


def run(name, out, root):
    overrides = [*SCENARIOS[name].split(), f"data_root='{root}'", "logger=csv"]
    if "data=csv" in overrides:
        if not (file := root / "streams" / f"{name}.csv").exists():
            return print(f"{file} is missing", file=sys.stderr)
        overrides.append(f"data.path='{file}'")
    overrides += [f"hydra.{kind}.dir='{out / name}'" for kind in ("run", "sweep")]
    subprocess.run([sys.executable, "-m", "lightning_pastacc.experiments.cli", *overrides], check=True)


def tables(out):
    runs = {run.title if name == "paper" else name: run for name in SCENARIOS for run in find_runs(out / name).values()}
    methods = ["probe", "boundary", "gradsum", "subsample", "no change"]

    def show(title, row, digits=3):
        print(
            f"\n{title}\n\n{pd.DataFrame({name: row(run) for name, run in runs.items()}).T.round(digits).to_markdown()}"
        )

    def of(run, key, names, unit=1):
        return {f"{name} {key}": unit * run.scores[name].get(key, float("nan")) for name in names}

    show("R² per class", lambda run: of(run, "r2", methods))
    show(
        "Overall change, in points",
        lambda run: {
            "flipped %": 100 * run.flipped,
            **of(run, "rmse", methods, 100),
            "ratio": run.scores["subsample"]["rmse"] / max(run.scores["probe"]["rmse"], 1e-12),
        },
    )
    show(
        "95% intervals: coverage in %, width in points",
        lambda run: {
            **of(run, "draws", ["probe"]),
            "significant below": 100 * binom.ppf(0.05 / len(runs), n := run.scores["probe"]["draws"], 0.95) / n,
            **of(run, "worst_class_coverage", ["probe"], 100),
            **of(run, "coverage", methods[:4], 100),
            **of(run, "width", methods[:4], 100),
        },
        2,
    )
    runs = dict(list(runs.items())[: len(find_runs(out / "paper"))])
    published = dict(zip((run.title for run in runs.values()), PAPER))
    show(
        "The paper's Table 1: gradsum, in-sample",
        lambda run: {
            "paper": published[run.title],
            "ours": pd.Series(run.paper["r2"]).mean(),
            "one line for all classes": run.paper["pooled_r2"],
            "to runner-up": run.to_runner_up,
            **{f"class {k}": run.paper["r2"].get(k) for k in range(10)},
        },
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--only", nargs="*", choices=SCENARIOS, default=SCENARIOS)
    args = parser.parse_args()
    for scenario in args.only:
        if not find_runs(args.out / scenario):
            run(scenario, args.out.absolute(), args.data_root.absolute())
    tables(args.out)
