"""The probe on updates made to break it, and the gate with the true drop just either side of its limit.

python -m benchmarks.coverage
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom

from benchmarks.synthetic import Blend, hard_cases, nudged, past_of, trained, with_confident_broken
from lightning_pastacc import Gate, PastAccuracy, Probe
from lightning_pastacc.core.candidate import Candidate
from lightning_pastacc.experiments.scores import score
from lightning_pastacc.experiments.subsample import subsample

TOLERANCE = 0.002


def estimates(past, draws, **settings):
    """(the estimates' reports, the exact report) of the step from version 0 to version 1."""
    engine = PastAccuracy(past, **settings)
    engine.prepare(Blend(0))
    return [engine.estimate(Blend(1)) for _ in range(draws)], engine.verify(Blend(1))


def record(engine, model, ready=True):
    """Make a model the next update's start with no full pass, as a fit with verify_every=0 does."""
    with engine.open(model) as session:
        candidate = Candidate(session.snapshot())
        report = session.estimate(candidate, 0, ready=ready)
        session.record(report, candidate, roll_back=False)
        session.begin(candidate.weights, paired=True)
    return report


def after_two_updates(labels, before, after, draws, gate=None, method=None):
    """As `estimates`, where the last full pass is two updates old. Each draw takes all three anew."""
    past = past_of(labels, nudged(nudged(before, seed=5), seed=6), nudged(before, seed=5), before, after)
    first = PastAccuracy(past)
    first.prepare(Blend(0))
    reports = []
    for seed in range(draws):
        engine = PastAccuracy(past, method=method or Probe(), gate=Gate(1), seed=seed)
        engine.ledger.state = first.ledger.state
        record(engine, Blend(1))
        record(engine, Blend(2))
        engine.process.gate = gate
        reports.append(engine.estimate(Blend(3)))
    return reports, estimates(past_of(labels, before, after), 0, gate=gate)[1]


# By name: (labels, logits before, logits after, draws, the gate) -> (the estimates' reports, the exact report).
MODES = {
    "default": lambda *case, draws, gate=None: estimates(past_of(*case), draws, gate=gate),
    "tolerance": lambda *case, draws, gate=None: estimates(
        past_of(*case), draws, gate=gate, method=Probe(tolerance=TOLERANCE)
    ),
    "no full pass": after_two_updates,
    "tolerance, no full pass": partial(after_two_updates, method=Probe(tolerance=TOLERANCE)),
}


def intervals(size, draws, mode):
    rows, rng = {}, np.random.default_rng(0)
    for name, case in hard_cases(size).items():
        reports, exact = MODES[mode](*case, draws=draws)
        samples = int(np.mean([report.samples for report in reports]))
        probe = score([(report.estimated, exact.actual) for report in reports])
        rival = score([(subsample(exact.actual, samples, rng), exact.actual) for _ in range(draws)])
        rows[name] = {
            "flipped %": 100 * (exact.actual.broken + exact.actual.fixed),
            "samples": samples,
            **{
                key: 100 * probe[key] for key in ("coverage", "class_coverage", "worst_class_coverage", "rmse", "width")
            },
            **{f"subsample {key}": 100 * rival[key] for key in ("coverage", "rmse", "width")},
        }
    lowest = binom.ppf(0.05 / len(rows), draws, 0.95) / draws
    print(pd.DataFrame(rows).T.round(3).to_markdown(), f"\nBelow {lowest:.1%} is significant.\n", flush=True)


def verdicts(size, draws, mode):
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
            reports, exact = MODES[mode](labels, before, after, draws=draws, gate=gate)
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
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args = parser.parse_args()
    for name in args.modes:
        print(f"# {name}\n")
        intervals(100_000, args.draws, name)
        verdicts(100_000, args.draws // 2, name)
        if name == "default":
            harmless(1_000_000, args.draws // 2)
