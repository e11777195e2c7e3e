"""The current state, kept in step with its folder and among ranks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_pastacc.core.files import make_folder
from lightning_pastacc.core.history.state import State
from lightning_pastacc.core.history.store import Store, StoreError
from lightning_pastacc.core.models.ranks import Ranks


class Ledger:
    def __init__(self, dirpath: str | os.PathLike | None) -> None:
        if dirpath is not None and "://" in str(dirpath):
            raise ValueError(f"dirpath must be a local or mounted folder, since it is locked; {dirpath} is a URL.")
        self.store = None if dirpath is None else Store(Path(dirpath).expanduser().absolute())
        self.state = State()
        self._writing = False

    def current(self) -> State:
        """The state, with what other processes have stored. Ranks other than the leader read only once."""
        if self.store and not self._writing:
            never_read = not (self.store.checksum or self.state.versions)
            if Ranks().leader or never_read:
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
                    if self.store and ranks.leader:
                        self.store.repair()
                if ranks.world > 1 and ranks.any(ranks.broadcast(self.state.signature) != self.state.signature):
                    self.state = ranks.broadcast(self.state)
                self._writing = True
                stack.callback(setattr, self, "_writing", False)
            yield

    def commit(self, state: State, ranks: Ranks) -> None:
        """Make it the current state. If it cannot be stored, the state stays as it was."""
        state = state.pruned()
        if self.store:
            with ranks.together():
                if ranks.leader:
                    self.store.save(state)
        self.state = state

    def hold(self, state: State) -> None:
        """Make it the current state in memory only. The next commit stores it."""
        self.state = state.pruned()


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    make_folder(folder)
    try:
        held = FileLock(folder / "lock", thread_local=False).acquire(timeout=0)
    except Timeout:
        raise StoreError(
            f"Another update is writing to {folder}. Wait for it to end, or use another dirpath."
        ) from None
    with held:
        yield
