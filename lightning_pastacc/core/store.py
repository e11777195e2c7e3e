"""The state on disk. docs/storage.md describes the format."""

import json
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors import torch as safetensors

from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.files import write_atomically
from lightning_pastacc.core.gradients import Gradients
from lightning_pastacc.core.margins import Reading
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.sketch import Sketch
from lightning_pastacc.core.state import State
from lightning_pastacc.core.trail import Point, Trail
from lightning_pastacc.core.weights import Weights

FORMAT = 1
T = TypeVar("T")


class StoreError(RuntimeError):
    pass


class Store:
    """Large values are files named by their hash and written once. Replacing `state.json` commits them all."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.index, self.objects = folder, folder / "state.json", folder / "objects"
        self.adopted = folder / "adopted.safetensors"
        self.checksum = ""  # of the index that this process last read or wrote
        self._values: dict[str, Any] = {}  # by file name, so that nothing is read or written twice

    def load(self) -> State | None:
        """`None` if the folder holds nothing newer than this process has seen."""
        checksum, index = self._read_index()
        if checksum == self.checksum:
            return None
        known, values = self._values, {}

        def get(name: str, build: Callable[[Any], T]) -> T:
            if name not in values:
                values[name] = known[name] if name in known else build(self._read_object(name))
            return values[name]

        state = _decode(index, get) if checksum else State()
        self.checksum, self._values = checksum, values
        return state

    def history(self) -> list[Report]:
        """The reports alone."""
        return [Report.from_dict(self._read_object(name)) for name in self._read_index()[1].get("history", ())]

    def save(self, state: State) -> None:
        if not self.index.exists():  # so that objects without an index always mean damage
            self._write_index(_encode(State(), lambda *_: ""))
        if state.adopted:
            self._publish(state.adopted)
        names, values = {id(value): name for name, value in self._values.items()}, {}

        def put(value: Any, content: Callable[[], Any]) -> str:
            if id(value) not in names:
                names[id(value)] = self._write_object(content())
            values[names[id(value)]] = value
            return names[id(value)]

        self._write_index(_encode(state, put))
        self._values = values
        for file in [*self.objects.glob("?" * 32 + ".*"), *self.folder.glob(".*.tmp"), *self.objects.glob(".*.tmp")]:
            if file.name not in values:
                file.unlink()

    def _publish(self, weights: Weights) -> None:
        try:
            with safe_open(self.adopted, "pt") as file:
                if (file.metadata() or {}).get("fingerprint") == weights.fingerprint:
                    return
        except FileNotFoundError:
            pass
        except SafetensorError as error:
            raise StoreError(f"{self.adopted} is damaged. Nothing was changed. Delete it to get it anew.") from error
        write_atomically(self.adopted, safetensors.save(weights.plain, {"fingerprint": weights.fingerprint}))

    def _read_index(self) -> tuple[str, dict[str, Any]]:
        if not self.index.exists():
            if any(self.objects.glob("?" * 32 + ".*")):
                raise self._damaged(self.index, "is missing")
            return "", {}
        try:
            whole = json.loads(self.index.read_bytes())
            if whole["format"] > FORMAT:
                raise StoreError(
                    f"{self.index} has format {whole['format']}, and this release reads up to {FORMAT}. "
                    "Nothing was changed. Upgrade lightning_pastacc."
                )
            if _digest(json.dumps(whole["state"]).encode()) == whole["checksum"]:
                return whole["checksum"], whole["state"]
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(self.index, "is damaged") from error
        raise self._damaged(self.index, "is damaged")

    def _write_index(self, index: dict[str, Any]) -> None:
        checksum = _digest(json.dumps(index).encode())
        write_atomically(self.index, json.dumps({"format": FORMAT, "checksum": checksum, "state": index}).encode())
        self.checksum = checksum

    def _read_object(self, name: str) -> Any:
        path = self.objects / name
        if not path.is_file():
            raise self._damaged(path, "is missing")
        content = path.read_bytes()
        if _digest(content) != path.stem:
            raise self._damaged(path, "is damaged")
        return json.loads(content) if path.suffix == ".json" else safetensors.load(content)

    def _write_object(self, content: bytes | str) -> str:
        data, suffix = (content.encode(), ".json") if isinstance(content, str) else (content, ".safetensors")
        name = _digest(data) + suffix
        write_atomically(self.objects / name, data)
        return name

    def _damaged(self, path: Path, how: str) -> StoreError:
        return StoreError(
            f"{path} {how}. Nothing was changed. Restore {self.folder} from a backup, or use a new dirpath."
        )


def _digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}


_ARRAYS = ("signal", "gain", "count", "extent", "errors")


def _encode(state: State, put: Callable[[Any, Callable[[], Any]], str]) -> dict[str, Any]:
    def tensors(value: Any, named: dict[str, Any]) -> str:
        return put(value, lambda: safetensors.save({name: torch.as_tensor(array) for name, array in named.items()}))

    def weights(value: Weights | None) -> str | None:
        return tensors(value, value.tensors) if value else None

    def gradients(g: Gradients) -> dict[str, Any]:
        rows = tensors(g.rows, {"rows": g.rows})
        sketch = g.sketch and tensors(g.sketch, g.sketch.scales)
        return {"sizes": g.sizes, "labels": g.labels.tolist(), "mass": g.mass.tolist(), "rows": rows, "sketch": sketch}

    def baseline(b: Baseline) -> dict[str, Any]:
        parts = {"weights": weights(b.weights), "reading": tensors(b.reading, _fields(b.reading))}
        return {**_fields(b), **parts, "gradients": b.gradients and gradients(b.gradients)}

    def point(p: Point) -> dict[str, Any]:
        arrays = {name: getattr(p, name).tolist() for name in _ARRAYS}
        return {**arrays, "seen": p.seen, "before": weights(p.before), "after": weights(p.after)}

    return {
        **_fields(state),
        "baseline": state.baseline and baseline(state.baseline),
        "start": weights(state.start),
        "adopted": weights(state.adopted),
        "history": [put(report, report.to_json) for report in state.history],
        "trails": {name: {"paper": t.paper, "points": list(map(point, t.points))} for name, t in state.trails.items()},
    }


def _decode(index: dict[str, Any], get: Callable[[str, Callable[[Any], Any]], Any]) -> State:
    def weights(name: str | None) -> Any:
        return name and get(name, Weights)

    def gradients(g: dict[str, Any]) -> Gradients:
        rows, sketch = get(g["rows"], lambda named: named["rows"]), g["sketch"] and get(g["sketch"], Sketch)
        return Gradients(g["sizes"], np.array(g["labels"]), np.array(g["mass"]), rows, sketch)

    def baseline(b: dict[str, Any]) -> Baseline:
        reading = get(b["reading"], lambda named: Reading(**{name: t.numpy() for name, t in named.items()}))
        parts = {"weights": weights(b["weights"]), "reading": reading}
        return Baseline(**{**b, **parts, "gradients": b["gradients"] and gradients(b["gradients"])})

    def point(p: dict[str, Any]) -> Point:
        arrays = {name: np.array(p[name]) for name in _ARRAYS}
        return Point(**arrays, seen=tuple(p["seen"]), before=weights(p["before"]), after=weights(p["after"]))

    parts = {
        "baseline": index["baseline"] and baseline(index["baseline"]),
        **{name: weights(index[name]) for name in ("start", "adopted")},
        **{name: tuple(index[name]) for name in ("owed", "newcomers")},
        "history": tuple(get(name, Report.from_dict) for name in index["history"]),
        "trails": {name: Trail(t["paper"], tuple(map(point, t["points"]))) for name, t in index["trails"].items()},
    }
    return State(**{**index, **parts})
