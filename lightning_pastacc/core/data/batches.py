"""Cutting any set of past samples into batches, and loading them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_pastacc.core.data.past import Past


class Loader:
    """Serves every read of one update from one set of workers: starting them takes longer than a probe stage."""

    def __init__(self, past: Past) -> None:
        self.past = past
        sources = list(past.sources.values())
        layouts = [source.layout for source in sources] if len(sources) > 1 else [()]
        # Many small data sets would otherwise make many tiny batches.
        self._leaders = np.array([layouts.index(layout) for layout in layouts])
        self._batch_sizes = [source.batch_size for source in sources]
        self._plan: list[np.ndarray] = []
        self._pool = _pool(past, self._plan)

    def cut(self, indices: np.ndarray, ranks: int, most: int | None = None) -> list[np.ndarray]:
        """Positions in ascending `indices`, in runs that give each rank one batch of at most `most` samples."""
        mixed = self._leaders.any()
        leaders = self._leaders[self.past.layout.dataset_of(indices)] if mixed else np.zeros(len(indices), bool)
        workers = self._pool.num_workers if self._pool else 1
        runs = []
        for leader in np.unique(self._leaders):
            positions = np.flatnonzero(leaders == leader).astype(np.int32)
            if len(positions):
                size = ranks * min(self._batch_sizes[leader], most or len(positions))
                runs += np.array_split(positions, max(math.ceil(len(positions) / size), min(workers, len(positions))))
        return runs

    def load(self, plan: list[np.ndarray]) -> Iterator[tuple[Any, np.ndarray]]:
        """(batch, digests) for each array of indices."""
        if self._pool is None:
            return map(self.past.__getitem__, plan)
        self._plan[:] = plan
        return iter(self._pool)

    def close(self) -> None:
        self._pool = None  # its workers end with it


def _pool(past: Past, plan: list[np.ndarray]) -> DataLoader | None:
    loaders = [s.loader for s in past.sources.values() if s.loader is not None and s.loader.num_workers]
    if not loaders:
        return None
    widest = max(loaders, key=lambda loader: loader.num_workers)
    return DataLoader(
        past,
        batch_size=None,
        sampler=plan,
        collate_fn=_as_is,
        num_workers=widest.num_workers,
        pin_memory=widest.pin_memory,
        timeout=widest.timeout,
        prefetch_factor=widest.prefetch_factor,
        multiprocessing_context=widest.multiprocessing_context,
        worker_init_fn=partial(_start_worker, {loader.worker_init_fn for loader in loaders}),
        persistent_workers=True,
        generator=torch.Generator(),
    )


def _as_is(batch: Any) -> Any:
    return batch


def _start_worker(hooks: set[Callable[[int], None] | None], worker: int) -> None:
    for hook in filter(None, hooks):
        hook(worker)
