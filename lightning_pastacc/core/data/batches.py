"""Cutting any set of past samples into batches, and loading them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lightning_pastacc.core.data.past import Past
from lightning_pastacc.core.data.workers import Workers


class Loaded(NamedTuple):
    """One batch. It may have more rows than were asked for: a lone sample is doubled."""

    content: Any
    digests: np.ndarray  # one for each row
    dataloader_idx: int  # that of its first sample's data set


class Loader:
    """Cuts and loads batches.

    With `mix`, data sets of one layout share batches: many small ones would otherwise make many tiny batches. Without
    `singles`, a lone sample is doubled unless its own loader has a batch size of one: a model that squeezes its tensors
    may fail on it.
    """

    def __init__(self, past: Past, mix: bool, singles: bool) -> None:
        self.past = past
        self.singles = singles
        self.workers = Workers.of(past)
        sources = past.sources.values()
        layouts = [source.layout if mix and len(sources) > 1 else source for source in sources]
        first: dict[Any, int] = {}
        self._leaders = np.array([first.setdefault(layout, number) for number, layout in enumerate(layouts)])

    def cut(self, indices: np.ndarray, ranks: int, most: int | None = None) -> list[np.ndarray]:
        """Positions in ascending `indices`, in runs that give each rank one batch of at most `most` samples.

        A whole data set is cut where its own loader would cut it, which matters to int8 layers.
        """
        mixed = self._leaders.any()
        leaders = self._leaders[self.past.layout.dataset_of(indices)] if mixed else np.zeros(len(indices), bool)
        runs = []
        for leader in np.unique(self._leaders):
            _, source = self.past.in_order[leader]
            positions = np.flatnonzero(leaders == leader).astype(np.int32)
            if len(positions):
                size = ranks * min(source.batch_size, most or len(positions))
                workers = self.workers.count if source.workers else 1
                size = min(size, math.ceil(len(positions) / workers))  # so that none of them is idle
                runs += np.split(positions, range(size, len(positions), size))
        return runs

    def load(self, plan: list[np.ndarray]) -> Iterator[Loaded]:
        """Load a batch for each array of indices."""
        numbers = self.past.layout.dataset_of(np.array([indices[0] for indices in plan], np.int64))
        named = [self.past.in_order[number] for number in numbers]
        sources = [source for _, source in named]
        if not self.singles:
            plan = [rows.repeat(2) if len(rows) == 1 < s.batch_size else rows for rows, s in zip(plan, sources)]
        for_workers = [indices for indices, source in zip(plan, sources) if source.workers]
        from_workers = self.workers.load(for_workers) if for_workers else iter(())
        for indices, (name, source) in zip(plan, named):
            content, digests = next(from_workers) if source.workers else self.past[indices]
            yield Loaded(content, digests, self.past.places[name])
