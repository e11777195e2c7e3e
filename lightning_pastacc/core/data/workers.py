"""One set of worker processes for all the data sets whose loaders have some."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from lightning_pastacc.core.data.past import Past

_persistent: WeakKeyDictionary[Past, Workers] = WeakKeyDictionary()


class Workers:
    """They serve every read of one update: starting them takes longer than a probe stage.

    They hold the data sets as those were when they started. So they outlast a call only if the loaders ask for that.
    """

    @classmethod
    def of(cls, past: Past) -> Workers:
        """Those that an earlier call has left running, or new ones."""
        workers = _persistent.get(past)
        if workers is None or workers._owner != os.getpid():
            workers = cls(past)
        if workers._are_persistent:
            _persistent[past] = workers
        return workers

    def __init__(self, past: Past) -> None:
        self._loaders = [
            source.loader for source in past.sources.values() if source.loader is not None and source.workers
        ]
        self.count = max((source.workers for source in past.sources.values()), default=0)
        # A data set that was given no workers may hold a handle that cannot be sent to one.
        stand_in = {"dataset": None, "collate": default_collate, "loader": None}
        self._past = Past({name: s if s.workers else replace(s, **stand_in) for name, s in past.sources.items()})  # type: ignore[arg-type]
        self._are_persistent = bool(self._loaders) and all(loader.persistent_workers for loader in self._loaders)
        self._owner = os.getpid()
        self._plan: list[np.ndarray] = []
        self._pool: DataLoader | None = None
        self._batches: Any = None

    def load(self, plan: list[np.ndarray]) -> Iterator[tuple[Any, np.ndarray]]:
        """(batch, digests) for each array of indices. Workers that have died since the last read are replaced."""
        if self._pool is None or not all(worker.is_alive() for worker in self._batches._workers):
            self.close()
            self._pool = self._new_pool()
        self._plan[:] = plan
        self._batches = iter(self._pool)
        # Torch would raise a worker's death in whatever the process is doing then, such as training, and has no
        # public switch for that. A read still notices it.
        if self._batches._worker_pids_set:
            _remove_worker_pids(id(self._batches))
            self._batches._worker_pids_set = False
        return self._batches

    def release(self) -> None:
        """End a call."""
        if not self._are_persistent:
            self.close()

    def close(self) -> None:
        """Drop the pool, whose workers end with it."""
        self._pool = None
        self._batches = None

    def _new_pool(self) -> DataLoader:
        widest = max(self._loaders, key=lambda loader: loader.num_workers)
        return DataLoader(
            self._past,
            batch_size=None,
            sampler=self._plan,
            collate_fn=_as_is,
            num_workers=self.count,
            pin_memory=widest.pin_memory,
            timeout=widest.timeout,
            prefetch_factor=widest.prefetch_factor,
            multiprocessing_context=widest.multiprocessing_context,
            worker_init_fn=partial(_start_worker, {loader.worker_init_fn for loader in self._loaders}),
            persistent_workers=True,
            generator=torch.Generator(),
        )


def _as_is(batch: Any) -> Any:
    return batch


def _start_worker(hooks: set[Callable[[int], None] | None], worker: int) -> None:
    for hook in filter(None, hooks):
        hook(worker)
