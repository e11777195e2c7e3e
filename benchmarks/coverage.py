"""The probe on updates made to break it, and the gate with the true drop just either side of its limit.

python -m benchmarks.coverage
"""

import argparse

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom

from benchmarks.synthetic import Blend, hard_cases, nudged, past_of, trained, with_confident_broken
from lightning_pastacc import Gate, PastAccuracy
from lightning_pastacc.experiments.scores import score
from lightning_pastacc.experiments.subsample import subsample


def estimates(past, draws, **settings):
    """(the estimates' reports, the exact report) of the step from version 0 to version 1."""
    engine = PastAccuracy(past, **settings)
    engine.prepare(Blend(0))
    return [engine.estimate(Blend(1)) for _ in range(draws)], engine.verify(Blend(1))


def intervals(size, draws):
    rows, rng = {}, np.random.default_rng(0)
    for name, case in hard_cases(size).items():
        reports, exact = estimates(past_of(*case), draws)
        probe = score([(report.estimated, exact.actual) for report in reports])
        rival = score([(subsample(exact.actual, 2000, rng), exact.actual) for _ in range(draws)])
        rows[name] = {
            "flipped %": 100 * (exact.actual.broken + exact.actual.fixed),
            **{
                key: 100 * probe[key] for key in ("coverage", "class_coverage", "worst_class_coverage", "rmse", "width")
            },
            **{f"subsample {key}": 100 * rival[key] for key in ("coverage", "rmse", "width")},
        }
    lowest = binom.ppf(0.05 / len(rows), draws, 0.95) / draws
    print(pd.DataFrame(rows).T.round(3).to_markdown(), f"\nBelow {lowest:.1%} is significant.\n", flush=True)


def verdicts(size, draws):
    labels = torch.arange(size) % 10
    before, rows = trained(labels), {}
    right = (before.argmax(1) == labels).float()
    for name, gate, among, start in [
        ("max_drop, confident samples", Gate(0.01), labels >= 0, before),
        ("max_drop, beside an ordinary update", Gate(0.01), labels >= 0, nudged(before)),
        ("max_class_drop", Gate(1, max_class_drop=0.05), labels == 3, before),
    ]:
        limit = gate.max_class_drop or gate.max_drop
        lost = int((right - (start.argmax(1) == labels).float())[among].sum())
        for side in (0.98, 1.02):
            after = with_confident_broken(start, labels, round(side * limit * int(among.sum())) - lost, among)
            reports, exact = estimates(past_of(labels, before, after), draws, gate=gate)
            rows[f"{name}, {side:.0%} of the limit"] = {
                "truth": exact.verdict,
                "wrong %": 100 * np.mean([report.verdict != exact.verdict for report in reports]),
                "median samples": np.median([report.samples for report in reports]),
            }
    print(pd.DataFrame(rows).T.to_markdown(), "\n", flush=True)


def harmless(size, draws):
    labels = torch.arange(size) % 10
    reports, exact = estimates(past_of(labels, trained(labels), nudged(trained(labels))), draws, gate=Gate(0.01))
    samples = pd.Series([f"{report.verdict} after {report.samples:,}" for report in reports]).value_counts()
    print(f"{size:,} samples, true change {exact.actual} points:", samples.to_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--only", choices=["intervals", "verdicts", "harmless"])
    args = parser.parse_args()
    for part, size in ((intervals, 100_000), (verdicts, 100_000), (harmless, 1_000_000)):
        if args.only in (None, part.__name__):
            part(size, args.draws if part is intervals else args.draws // 2)
