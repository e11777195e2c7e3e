"""The state in a folder: committing it, reading it back, and publishing the adopted weights."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from safetensors.torch import load_file, save_file

from lightning_pastacc.core.files import rename, sync, write_atomically
from lightning_pastacc.core.history import format_1, format_2
from lightning_pastacc.core.history.state import State
from lightning_pastacc.core.models.copies import shared_copy
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.results import Report

FORMAT = 2  # which is written; each of these is read:
FORMATS = {1: format_1, 2: format_2}
OBJECTS = "?" * 32 + ".*"


class StoreError(RuntimeError):
    pass


class Store:
    """Large values are files named by their hash and written once. Replacing `state.json` commits them all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = folder / "state.json"
        self.objects = folder / "objects"
        self.adopted = folder / "adopted.safetensors"
        self.checksum = ""  # of the index that this process last read or wrote
        self._values: dict[str, Any] = {}  # by file name, so that nothing is read or written twice
        self._committed: Weights | None = None  # the adopted weights, according to the index
        self._published = ("", "")  # the fingerprint of the weights in their file, and its digest when it was sound

    def load(self) -> State | None:
        """The stored state, or `None` if the folder holds nothing newer than this process has seen."""
        return self._read(self._decode)

    def reports(self) -> list[Report]:
        """Read the reports alone."""

        def decode(format: Any, checksum: str, index: dict[str, Any]) -> list[Report]:
            return [Report.from_dict(self._read_object(name)) for name in format.report_names(index)] if index else []

        return self._read(decode)

    def save(self, state: State) -> None:
        """Commit a state, and then publish its adopted weights. They are written first, so that little can fail."""
        if not self.index.exists():  # so that objects without an index always mean damage
            self.checksum = self._write_index(format_2.encode(State(), lambda *_: "", published=""))
        names = {_identity(value): name for name, value in self._values.items()}
        values = {}

        def put(value: Any, content: Callable[[], format_2.Stored]) -> str:
            key = _identity(value)
            if key not in names:
                names[key] = self._write_object(content())
            values[names[key]] = value
            return names[key]

        weights = state.published
        staged = self.folder / ".adopted.tmp"
        published = self._published
        if weights and weights.fingerprint != published[0]:
            published = self._write_publication(weights, staged)
        index = format_2.encode(state, put, published[1] if weights else "")
        if values.keys() - self._values.keys():
            sync(self.objects)
        checksum = self._write_index(index)
        self._values = values
        self._committed = weights
        if published != self._published:
            self._published = ("", "")  # until the rename is known to have happened
            rename(staged, self.adopted)
        self._published = published
        self.checksum = checksum
        for file in [*self.objects.glob(OBJECTS), *self.folder.glob(".*.tmp"), *self.objects.glob(".*tmp*")]:
            if file.name not in values:
                with suppress(OSError):  # the commit stands, and the next one tries again
                    file.unlink()

    def repair(self) -> None:
        """Publish the adopted weights anew if their file is damaged or missing, or a crash left it behind."""
        if (weights := self._committed) is None:
            return
        found = _digest_file(self.adopted) if self.adopted.exists() else None
        if self._published != (weights.fingerprint, found):
            self._published = ("", "")
            self._published = self._write_publication(weights, self.adopted)

    def _write_publication(self, weights: Weights, path: Path) -> tuple[str, str]:
        """Returns (the weights' fingerprint, the file's digest)."""
        write_atomically(path, lambda file: save_file(weights.published, file, {"fingerprint": weights.fingerprint}))
        return weights.fingerprint, _digest_file(path)

    def _read[T](self, decode: Callable[[Any, str, dict[str, Any]], T]) -> T:
        """Readers take no lock, so a commit may delete the objects that they are about to read. They start again."""
        while True:
            content = self._index_bytes()
            try:
                return decode(*self._parse_index(content))
            except StoreError:
                if self._index_bytes() == content:
                    raise

    def _decode(self, format: Any, checksum: str, index: dict[str, Any]) -> State | None:
        if checksum == self.checksum:
            return None
        values: dict[str, Any] = {}

        def get[T](name: str, build: Callable[[Any], T]) -> T:
            if name not in values:
                values[name] = self._values[name] if name in self._values else build(self._read_object(name))
            return values[name]

        state = format.decode(index, get) if index else State()
        self.checksum = checksum
        self._values = values
        self._committed = state.published
        self._published = (state.published.fingerprint, index.get("published", "")) if state.published else ("", "")
        return state

    def _index_bytes(self) -> bytes | None:
        return self.index.read_bytes() if self.index.exists() else None

    def _parse_index(self, content: bytes | None) -> tuple[Any, str, dict[str, Any]]:
        """(the module that reads its format, its checksum, its content)."""
        if content is None:
            if any(self.objects.glob(OBJECTS)):
                raise self._damaged(self.index, "is missing")
            return format_2, "", {}
        try:
            whole = json.loads(content)
            if whole["format"] > FORMAT:
                raise StoreError(
                    f"{self.index} has format {whole['format']}, and this release reads up to {FORMAT}. "
                    "Nothing was changed. Upgrade lightning_pastacc."
                )
            if _digest(json.dumps(whole["state"]).encode()) == whole["checksum"]:
                return FORMATS[whole["format"]], whole["checksum"], whole["state"]
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(self.index, "is damaged") from error
        raise self._damaged(self.index, "is damaged")

    def _write_index(self, index: dict[str, Any]) -> str:
        checksum = _digest(json.dumps(index).encode())
        write_atomically(self.index, json.dumps({"format": FORMAT, "checksum": checksum, "state": index}).encode())
        return checksum

    def _read_object(self, name: str) -> Any:
        path = self.objects / name
        try:
            if _digest_file(path) != path.stem:
                raise self._damaged(path, "is damaged")
            if path.suffix == ".json":
                return json.loads(path.read_bytes())
            return {key: shared_copy(key, tensor) for key, tensor in load_file(path).items()}
        except FileNotFoundError, RuntimeError:  # torch's own error, if the file goes while it is being mapped
            if path.exists():
                raise
            raise self._damaged(path, "is missing") from None

    def _write_object(self, content: format_2.Stored) -> str:
        staged = self.objects / ".object.tmp"
        writable = content.encode() if isinstance(content, str) else partial(save_file, content)
        write_atomically(staged, writable, sync_folder=False)  # `save` does that once for all objects
        name = _digest_file(staged) + (".json" if isinstance(content, str) else ".safetensors")
        staged.replace(self.objects / name)
        return name

    def _damaged(self, path: Path, how: str) -> StoreError:
        return StoreError(
            f"{path} {how}. Nothing was changed. Restore {self.folder} from a backup, or use a new dirpath."
        )


def _identity(value: Any) -> Any:
    """Weights are the same object if their tensors are, as the frozen ones of two versions are."""
    return frozenset((name, id(t)) for name, t in value.tensors.items()) if isinstance(value, Weights) else id(value)


def _digest_file(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            hasher.update(piece)
    return hasher.hexdigest()


def _digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
