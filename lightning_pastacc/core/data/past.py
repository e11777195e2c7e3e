"""The past: named data sets, addressed by one running index."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from lightning_pastacc.core.data.classes import require_one_numbering
from lightning_pastacc.core.data.digests import UNKNOWN, batch_digests, item_digests
from lightning_pastacc.core.data.slices import Layout
from lightning_pastacc.core.data.sources import Source

PastData = Dataset | DataLoader | Mapping[str, Dataset | DataLoader]


class Past(Dataset):
    """An immutable collection of named data sets. `given` also has the names of those that repeated another."""

    def __init__(self, sources: Mapping[str, Source], given: Sequence[str] = ()) -> None:
        self.sources = dict(sources)
        self.places = {name: place for place, name in enumerate(dict.fromkeys([*given, *sources]))}  # dataloader_idx
        self.sizes = {name: len(source) for name, source in sources.items()}
        self.layout = Layout(self.sizes)
        if len(self) >= 2**31:
            raise ValueError(f"The past may hold up to 2**31 - 1 samples, not {len(self):,}. Give a part of it.")

    def __len__(self) -> int:
        return self.layout.total

    def add(self, given: Any, name: str | None = None) -> "Past":
        """The past with one data set more, or a mapping of them. One that is there already changes nothing."""
        if isinstance(given, Mapping):
            past = self
            for key, part in given.items():
                past = past._with(part, str(key))
        else:
            past = self._with(given, name)
        require_one_numbering({name: source.dataset for name, source in past.sources.items()})
        return past

    def _with(self, given: Any, name: str | None) -> "Past":
        source = Source.of(given)
        if any(source.same_as(other) for other in self.sources.values()):
            return Past(self.sources, [*self.places, name]) if name else self
        if name in self.sources:
            raise ValueError(f"The past holds other data named {name!r}. Use a new name, or remove_past({name!r}).")
        defaults = ("past", *(f"past_{i}" for i in range(2, len(self.sources) + 2)))
        name = name or next(free for free in defaults if free not in self.sources)
        return Past({**self.sources, name: source}, list(self.places))

    def without(self, name: str) -> "Past":
        sources = {key: source for key, source in self.sources.items() if key != name}
        return Past(sources, [key for key in self.places if key != name])

    def refreshed(self) -> "Past":
        """The past with each data set at the length that it has now."""
        sources = {name: source.refreshed() for name, source in self.sources.items()}
        return self if sources == self.sources else Past(sources, list(self.places))

    def split(self, indices: np.ndarray) -> Iterator[tuple[str, Source, np.ndarray]]:
        """Ascending running indices as (name, source, rows), for each data set that they touch."""
        offsets = self.layout.offsets
        cuts = indices.searchsorted(offsets)
        named = list(self.sources.items())
        for i in np.flatnonzero(np.diff(cuts)):
            yield *named[i], indices[cuts[i] : cuts[i + 1]] - offsets[i]

    def __getitem__(self, indices: np.ndarray) -> tuple[Any, np.ndarray]:
        """(one collated batch, its samples' digests) for ascending running indices of sources with one layout."""
        parts = [(source, rows) for _, source, rows in self.split(indices)]
        collate = parts[0][0].collate
        if collate is default_collate and all(type(source.dataset) is TensorDataset for source, _ in parts):
            columns = zip(*(source.dataset[torch.from_numpy(source.ids(rows))] for source, rows in parts))
            batch = [torch.cat(column) if len(parts) > 1 else column[0] for column in columns]
            return batch, batch_digests(batch, len(indices))
        pieces = [source.items(rows) for source, rows in parts]
        if parts[0][0].collates_itself:  # its samples cannot be told apart
            return collate(pieces[0]), np.full(len(indices), UNKNOWN, np.uint32)
        items = list(chain.from_iterable(pieces))
        if collate is default_collate:
            batch = collate(items)
            return batch, batch_digests(batch, len(indices))
        digests = item_digests(items)  # before collating, which may pad them or take them apart
        return collate(items), digests
