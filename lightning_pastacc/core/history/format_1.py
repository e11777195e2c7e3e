"""Reading format 1 of `state.json`, which release 0.1.0 wrote. The next commit stores the result as format 2.

Format 1 knew a model by its weights, so their fingerprints serve as ids. Its keys:

| Key | Holds |
|---|---|
| `baseline` | The one model that has results, or null. Its keys are in the rows below |
| - `weights`, `reading` | Objects: its weights, and each sample's `labels`, `margins` and `rivals` |
| - `sizes`, `classes`, `probabilities`, `precision` | The data sets' sizes, and the kind of its outputs |
| - `gradients` | Null, or `sizes`, `labels`, `mass`, `rows` and `sketch` as in format 2's `gradsum` |
| - `recipe`, `bandwidth` | The rest of format 2's `gradsum` |
| `start`, `adopted` | Objects or null: the weights that changes count from, and those last adopted |
| `history` | The reports' objects |
| `based_at` | How many updates there were when the baseline was measured |
| `owed` | Empty, or what a baseline that was never adopted had lost. The adopted weights give it anew |
| `joined`, `newcomers` | Each data set's accuracy on joining, and those for which it was still provisional |
| `trails`, `fits`, `updates`, `steps` | Format 2's `calibrations`, `fits`, `updates` and `steps` |
"""

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.data.digests import UNKNOWN
from lightning_pastacc.core.data.slices import Layout
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.outputs import OutputKind
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.history.events import Event, History, Origin, Prepared, Started, Updated
from lightning_pastacc.core.history.format_2 import Get, Json, decode_calibration, decode_gradients, decode_weights
from lightning_pastacc.core.history.state import State, Version
from lightning_pastacc.core.results import Report


def report_names(index: Json) -> list[str]:
    return index["history"]


def decode(index: Json, get: Get) -> State:
    reports = [get(name, Report.from_dict) for name in index["history"]]
    baseline = _baseline(index["baseline"], get) if index["baseline"] else None
    start = decode_weights(index["start"], get)
    adopted = decode_weights(index["adopted"], get)

    no_results = Evaluation.empty(baseline.evaluation.kind if baseline else OutputKind(2, False, 0))
    named = [id for report in reports for id in (report.weights_before, report.weights_after)]
    versions = {id: Version(id, id, no_results) for id in named}
    versions |= {w.fingerprint: Version(w.fingerprint, w.fingerprint, no_results, w) for w in (start, adopted) if w}
    if baseline:
        versions[baseline.id] = baseline
    history = _history(
        index,
        reports,
        baseline=baseline.id if baseline else None,
        start=start.fingerprint if start else None,
        adopted=adopted.fingerprint if adopted else None,
    )
    return State(
        history=history,
        versions=versions,
        joined={name: accuracy for name, accuracy in index["joined"].items() if name not in index["newcomers"]},
        calibrations={name: decode_calibration(trail, get) for name, trail in index["trails"].items()},
        fits=index["fits"],
        updates=index["updates"],
        steps=index["steps"],
    ).pruned()


def _baseline(baseline: Json, get: Get) -> Version:
    tensors: dict[str, Tensor] = get(baseline["reading"], dict)
    labels, margins, rivals = (tensors[key].numpy() for key in ("labels", "margins", "rivals"))
    scores = Scores(labels, margins, rivals, np.full(len(labels), UNKNOWN, np.uint32))
    epsilon = torch.finfo(getattr(torch, baseline["precision"].removeprefix("torch."))).eps
    kind = OutputKind(baseline["classes"], baseline["probabilities"], epsilon)
    evaluation = Evaluation(kind, Layout(baseline["sizes"]), scores, indices=None, full=True)
    settings = {"recipe": baseline["recipe"], "bandwidth": baseline["bandwidth"], "datasets": baseline["sizes"]}
    gradients = baseline["gradients"] and decode_gradients(baseline["gradients"] | settings, get)
    weights = decode_weights(baseline["weights"], get)
    assert weights
    return Version(weights.fingerprint, weights.fingerprint, evaluation, weights, gradients)


def _history(
    index: Json, reports: list[Report], baseline: str | None, start: str | None, adopted: str | None
) -> History:
    """Events that lead to the stored baseline, start and adopted weights. Format 1 recorded only the updates."""
    earlier: list[Event] = []
    later: list[Event] = []
    for report in reports:
        behind_baseline = report.update <= index["based_at"]
        verified = behind_baseline or bool(report.actual or report.cumulative)
        update = Updated(report.weights_before, report.weights_before, report.weights_after, report, verified)
        (earlier if behind_baseline else later).append(update)
    if baseline:
        earlier.append(Prepared(baseline, adopts=bool(adopted) and not index["owed"]))
    history = History((*earlier, *later))
    if adopted and history.adopted != adopted:
        history = history.with_event(Prepared(adopted, adopts=True))
    if (origin := start or baseline) and history.origin != Origin(origin, origin):
        history = history.with_event(Started(origin, origin))
    return history
