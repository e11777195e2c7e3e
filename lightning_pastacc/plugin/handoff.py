"""Bringing the monitor's state home from the workers of `ddp_spawn`, which return no callback state."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from lightning_pastacc.core.history.state import State
from lightning_pastacc.core.history.store import Store


class Received(NamedTuple):
    state: State | None  # `None` where a dirpath carries it
    updated: bool  # whether the fit made an update


class Handoff:
    """A private temporary folder, named in the parent, which runs no hook. It exists only once a worker writes."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.gettempdir()) / f"pastacc-{uuid4().hex}"
        weakref.finalize(self, _remove, self.folder, os.getpid())
        self.in_worker = False

    def send(self, state: State | None, updated: bool) -> None:
        """`state` is `None` where a dirpath carries it."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(mode=0o700)
        if state is not None:
            Store(self.folder).save(state)
        (self.folder / ("updated" if updated else "idle")).touch()

    def receive(self) -> Received | None:
        """What the worker sent, once after each spawned fit."""
        if self.in_worker or not self.folder.exists():
            return None
        received = Received(Store(self.folder).load(), (self.folder / "updated").exists())
        shutil.rmtree(self.folder)
        return received


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
