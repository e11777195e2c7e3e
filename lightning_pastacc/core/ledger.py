"""The current state, kept in step with its folder and among ranks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_pastacc.core.ranks import Ranks
from lightning_pastacc.core.results import Report
from lightning_pastacc.core.state import State
from lightning_pastacc.core.store import Store, StoreError


class Ledger:
    def __init__(self, dirpath: str | os.PathLike | None) -> None:
        if dirpath is not None and "://" in str(dirpath):
            raise ValueError(f"dirpath must be a local or mounted folder, since it is locked; {dirpath} is a URL.")
        self.store = None if dirpath is None else Store(Path(dirpath).expanduser().absolute())
        self.state = State()
        self._writing = False

    def current(self) -> State:
        """With what other processes stored since. Other ranks than the leader read only once: they may lag it."""
        if self.store and not self._writing and (Ranks().leader or not (self.store.checksum or self.state.baseline)):
            self.state = self.store.load() or self.state
        return self.state

    @contextmanager
    def writing(self, ranks: Ranks) -> Iterator[None]:
        """Hold the folder's lock, with the latest state on every rank."""
        with ExitStack() as stack:
            if not self._writing:
                with ranks.together():
                    if self.store and ranks.leader:
                        stack.enter_context(_lock(self.store.folder))
                    if ranks.rank == 0:
                        self.current()
                if ranks.any(ranks.broadcast(self.state.signature) != self.state.signature):
                    self.state = ranks.broadcast(self.state)
                self._writing = True
                stack.callback(setattr, self, "_writing", False)
            yield

    def stage(self, **changes: Any) -> None:
        """Changes reach memory first, so that a full disk loses nothing while this process lives."""
        self.state = replace(self.state, **changes)

    def add(self, report: Report) -> None:
        self.state = self.state.with_report(report)

    def commit(self, ranks: Ranks) -> None:
        if self.store:
            with ranks.together():
                if ranks.leader:
                    self.store.save(self.state)


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / "lock", thread_local=False).acquire(timeout=0)
    except Timeout:
        raise StoreError(
            f"Another update is writing to {folder}. Wait for it to end, or use another dirpath."
        ) from None
    with held:
        yield
