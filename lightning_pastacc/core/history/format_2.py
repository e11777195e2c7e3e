"""Format 2 of `state.json`, key by key. docs/storage.md describes it. Renaming a field must not change a key here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.data.slices import Layout, Slices
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.outputs import OutputKind
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.history.events import Event, History, Prepared, Started, Updated
from lightning_pastacc.core.history.state import State, Version
from lightning_pastacc.core.methods.calibration import Calibration, Point
from lightning_pastacc.core.methods.gradients import Gradients
from lightning_pastacc.core.methods.last_layer import LastLayerGradients
from lightning_pastacc.core.methods.sketch import Sketch
from lightning_pastacc.core.models.placement import Placement
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.sampling.carried import Carried
from lightning_pastacc.core.sampling.totals import Totals

type Json = dict[str, Any]
type Stored = str | dict[str, Tensor]  # the content of a JSON file, or of a safetensors file
type Put = Callable[[Any, Callable[[], Stored]], str]  # (a value, its file's content) -> the object's name
type Get = Callable[[str, Callable[[Any], Any]], Any]  # (an object's name, from its content to a value) -> the value

OWN_FILE = 2**18  # bytes from which a tensor of weights has an object to itself, which versions can share


def encode(state: State, put: Put, published: str) -> Json:
    return {
        "events": [_encode_event(event, put) for event in state.history.events],
        "models": {id: _encode_version(version, put) for id, version in state.versions.items()},
        "joined": state.joined,
        "calibrations": {name: _encode_calibration(c, put) for name, c in state.calibrations.items()},
        "fits": state.fits,
        "updates": state.updates,
        "steps": state.steps,
        "placement": state.placement and _encode_placement(state.placement),
        "published": published,
    }


def decode(index: Json, get: Get) -> State:
    return State(
        history=History(tuple(_decode_event(event, get) for event in index["events"])),
        versions={id: _decode_version(id, version, get) for id, version in index["models"].items()},
        joined=index["joined"],
        calibrations={name: decode_calibration(c, get) for name, c in index["calibrations"].items()},
        fits=index["fits"],
        updates=index["updates"],
        steps=index["steps"],
        placement=_decode_placement(index["placement"]) if index.get("placement") else None,
    )


def report_names(index: Json) -> list[str]:
    return [event["report"] for event in index["events"] if event["event"] == "updated"]


def _encode_placement(placement: Placement) -> Json:
    return {
        "device": placement.device,
        "dtype": placement.dtype,
        "autocast": placement.autocast,
        "batch_size": placement.batch_size,
        "forks": placement.forks,
    }


def _decode_placement(placement: Json) -> Placement:
    return Placement(*(placement[key] for key in ("device", "dtype", "autocast", "batch_size", "forks")))


def _encode_event(event: Event, put: Put) -> Json:
    match event:
        case Prepared(model, adopts):
            return {"event": "prepared", "model": model, "adopts": adopts}
        case Started(start, before, adopts):
            return {"event": "started", "start": start, "before": before, "adopts": adopts}
        case Updated(start, before, after, report, verified):
            models = {"start": start, "before": before, "after": after}
            return {"event": "updated", **models, "report": put(report, report.to_json), "verified": verified}


def _decode_event(event: Json, get: Get) -> Event:
    if event["event"] == "prepared":
        return Prepared(event["model"], event["adopts"])
    if event["event"] == "started":
        return Started(event["start"], event["before"], event["adopts"])
    return Updated(
        event["start"], event["before"], event["after"], get(event["report"], Report.from_dict), event["verified"]
    )


def _encode_version(version: Version, put: Put) -> Json:
    evaluation = version.evaluation
    return {
        "fingerprint": version.fingerprint,
        "weights": _encode_weights(version.weights, put),
        "classes": evaluation.kind.classes,
        "probabilities": evaluation.kind.probabilities,
        "epsilon": evaluation.kind.epsilon,
        "sizes": evaluation.layout.sizes,
        "full": evaluation.full,
        "changed": evaluation.changed,
        "scores": _encode_scores(evaluation.scores, put),
        "indices": _encode_indices(evaluation.indices, put),
        "spare": _encode_scores(evaluation.spare, put),
        "gradsum": version.gradients and _encode_gradients(version.gradients, put),
        "carried": version.carried and _encode_carried(version.carried, put),
        "accuracy": version.accuracy and _encode_accuracy(version.accuracy, put),
    }


def _decode_version(id: str, version: Json, get: Get) -> Version:
    evaluation = Evaluation(
        kind=OutputKind(version["classes"], version["probabilities"], version["epsilon"]),
        layout=Layout(version["sizes"]),
        scores=_decode_scores(version["scores"], get),
        indices=_decode_indices(version["indices"], get),
        full=version["full"],
        changed=version["changed"],
        spare=_decode_scores(version["spare"], get),
    )
    return Version(
        id,
        version["fingerprint"],
        evaluation,
        weights=decode_weights(version["weights"], get),
        gradients=version["gradsum"] and decode_gradients(version["gradsum"], get),
        carried=version["carried"] and _decode_carried(version["carried"], get),
        accuracy=version["accuracy"] and _decode_accuracy(version["accuracy"], get),
    )


def _encode_carried(carried: Carried, put: Put) -> Json:
    def columns() -> dict[str, Any]:
        return {"margins": carried.margins, "rivals": _narrowed(carried.rivals), "ages": carried.ages}

    return {
        "sizes": carried.layout.sizes,
        "indices": _encode_indices(carried.indices, put),
        "results": _put_tensors(carried, columns, put),
    }


def _decode_carried(carried: Json, get: Get) -> Carried:
    indices = _decode_indices(carried["indices"], get)

    def build(tensors: dict[str, Tensor]) -> Carried:
        columns = tensors["margins"], tensors["rivals"].int(), tensors["ages"]
        return Carried(Layout(carried["sizes"]), indices, *(column.numpy() for column in columns))

    return get(carried["results"], build)


def _encode_accuracy(accuracy: Totals, put: Put) -> Json:
    def columns() -> dict[str, Any]:
        return {
            "size": accuracy.size,
            "right": accuracy.delta,
            "variance": accuracy.variance,
            "heaviest": accuracy.heaviest,
            "limits": accuracy.limits,
        }

    slices = accuracy.slices
    return {"classes": slices.classes, "sizes": slices.datasets.sizes, "totals": _put_tensors(accuracy, columns, put)}


def _decode_accuracy(accuracy: Json, get: Get) -> Totals:
    def build(tensors: dict[str, Tensor]) -> Totals:
        slices = Slices(accuracy["classes"], Layout(accuracy["sizes"]))
        size, *rest = (tensors[key].numpy() for key in ("size", "right", "variance", "heaviest", "limits"))
        return Totals(slices, size, 0 * size, None, *rest)

    return get(accuracy["totals"], build)


def _encode_weights(weights: Weights | None, put: Put) -> list[str] | None:
    if weights is None:
        return None
    small = {name: tensor for name, tensor in weights.tensors.items() if tensor.nbytes < OWN_FILE}
    large = [{name: tensor} for name, tensor in weights.tensors.items() if name not in small]
    return [put(Weights(part), part.copy) for part in (small, *large)]


def decode_weights(names: list[str] | str | None, get: Get) -> Weights | None:
    """Format 1 names a single object."""
    if not names:
        return None
    parts = [get(name, Weights) for name in ([names] if isinstance(names, str) else names)]
    return Weights({name: tensor for part in parts for name, tensor in part.tensors.items()})


def _encode_scores(scores: Scores, put: Put) -> str | None:
    def columns() -> dict[str, Any]:
        return {
            "labels": _narrowed(scores.labels),
            "margins": scores.margins,
            "rivals": _narrowed(scores.rivals),
            "digests": scores.digests.view(np.int32),
        }

    return _put_tensors(scores, columns, put) if len(scores) else None


def _decode_scores(name: str | None, get: Get) -> Scores:
    def build(tensors: dict[str, Tensor]) -> Scores:
        labels, margins, rivals, digests = (tensors[key].numpy() for key in ("labels", "margins", "rivals", "digests"))
        return Scores(labels.astype(np.int32), margins, rivals.astype(np.int32), digests.view(np.uint32))

    return get(name, build) if name else Scores.zeros(0)


def _encode_indices(indices: np.ndarray | None, put: Put) -> str | None:
    if indices is None:
        return "all"
    return _put_tensors(indices, lambda: {"indices": indices}, put) if len(indices) else None


def _decode_indices(name: str | None, get: Get) -> np.ndarray | None:
    if name == "all":
        return None
    return get(name, lambda tensors: tensors["indices"].numpy()) if name else np.empty(0, np.int32)


def _encode_gradients(gradients: Gradients, put: Put) -> Json:
    pairs = gradients.pairs if isinstance(gradients, LastLayerGradients) else None
    return {
        "recipe": gradients.recipe,
        "bandwidth": gradients.bandwidth,
        "datasets": gradients.datasets,
        "sizes": gradients.parameters,
        "labels": gradients.labels.tolist(),
        "mass": gradients.mass.tolist(),
        "rows": _put_tensors(gradients.rows, lambda: {"rows": gradients.rows}, put),
        "sketch": gradients.sketch and _put_tensors(gradients.sketch, gradients.sketch.scales.copy, put),
        "pairs": None if pairs is None else _put_tensors(pairs, lambda: {"pairs": pairs}, put),
    }


def decode_gradients(gradients: Json, get: Get) -> Gradients:
    build: Callable[..., Gradients] = Gradients
    if pairs := gradients.get("pairs"):  # format 1 has no such key
        build = partial(LastLayerGradients, pairs=get(pairs, lambda tensors: tensors["pairs"].numpy()))
    return build(
        recipe=gradients["recipe"],
        bandwidth=gradients["bandwidth"],
        datasets=gradients["datasets"],
        parameters=gradients["sizes"],
        labels=np.array(gradients["labels"]),
        mass=np.array(gradients["mass"]),
        rows=get(gradients["rows"], lambda tensors: tensors["rows"]),
        sketch=gradients["sketch"] and get(gradients["sketch"], Sketch),
    )


def _encode_calibration(calibration: Calibration, put: Put) -> Json:
    points = [
        {
            "signal": point.signal.tolist(),
            "gain": point.gain.tolist(),
            "count": point.count.tolist(),
            "extent": point.extent.tolist(),
            "errors": point.errors.tolist(),
            "seen": point.seen,
            "before": _encode_weights(point.before, put),
            "after": _encode_weights(point.after, put),
        }
        for point in calibration.points
    ]
    return {"paper": calibration.paper, "points": points}


def decode_calibration(calibration: Json, get: Get) -> Calibration:
    points = [
        Point(
            signal=np.array(point["signal"]),
            gain=np.array(point["gain"]),
            count=np.array(point["count"]),
            extent=np.array(point["extent"]),
            errors=np.array(point["errors"]),
            seen=tuple(point["seen"]),
            before=decode_weights(point["before"], get),
            after=decode_weights(point["after"], get),
        )
        for point in calibration["points"]
    ]
    return Calibration(calibration["paper"], tuple(points))


def _put_tensors(value: Any, named: Callable[[], dict[str, Any]], put: Put) -> str:
    return put(value, lambda: {name: torch.as_tensor(part).contiguous() for name, part in named().items()})


def _narrowed(classes: np.ndarray) -> np.ndarray:
    return classes.astype(np.int16) if classes.max() < 2**15 else classes
