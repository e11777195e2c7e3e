"""What one training run leaves behind, and its file."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lightning_pastacc.core.files import write_atomically

VERSION = 1
SUFFIX = ".profile.safetensors"
CURVES = ("val_accuracy", "val_loss", "train_loss")
ARRAYS = ("statistics", "curves")


@dataclass(frozen=True, eq=False)
class Record:
    """Row e of `statistics` and of `curves` is the state after e epochs, so row 0 is the untrained model.

    `curves` has one column for each of `CURVES`. `final_accuracy` is the logged metric `final_metric`, and is
    `None` unless the fit ended and its last weights were evaluated.
    """

    config: dict[str, Any]
    layers: list[str]
    max_epochs: int | None
    statistics: np.ndarray
    curves: np.ndarray
    finished: bool = False
    final_accuracy: float | None = None
    final_metric: str | None = None

    @property
    def epochs(self) -> int:
        return len(self.statistics) - 1

    @property
    def diverged(self) -> bool:
        """Whether weights that were finite are no longer so."""
        missing = np.isnan(self.statistics)
        return bool((missing[-1] & ~missing.all(axis=0)).any())

    def curve(self, name: str) -> np.ndarray:
        return self.curves[:, CURVES.index(name)]


def save_record(record: Record, path: Path) -> None:
    arrays = {name: np.ascontiguousarray(getattr(record, name), dtype=np.float64) for name in ARRAYS}
    run = json.dumps({field.name: getattr(record, field.name) for field in fields(record) if field.name not in ARRAYS})
    write_atomically(path, save(arrays, {"version": str(VERSION), "run": run, "checksum": _checksum(run, arrays)}))


def load_record(path: str | Path) -> Record:
    damaged = f"{path} is damaged, or is not a profile. Move it away, and train that run again."
    try:
        with safe_open(path, "numpy") as file:
            metadata = dict(file.metadata() or {})
            version = int(metadata["version"])
            arrays = {name: file.get_tensor(name) for name in ARRAYS} if version == VERSION else {}
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(damaged) from error
    if version > VERSION:
        raise ValueError(f"{path} has format {version}, and this release reads {VERSION}. Upgrade lightning-pastacc.")
    if metadata.get("checksum") != _checksum(metadata.get("run", ""), arrays):
        raise ValueError(damaged)
    return Record(**json.loads(metadata["run"]), **arrays)


def load_records(folder: str | Path) -> list[Record]:
    """Every record in a folder, finished or not."""
    return [load_record(path) for path in sorted(Path(folder).glob(f"*{SUFFIX}"))]


def _checksum(run: str, arrays: dict[str, np.ndarray]) -> str:
    content = [run.encode(), *(repr(array.shape).encode() + array.tobytes() for array in arrays.values())]
    return xxhash.xxh3_64_hexdigest(b"".join(content))
