"""The past: named data sets, addressed by one running index."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from lightning_pastacc.core.data.classes import Numbering, one_numbering
from lightning_pastacc.core.data.digests import UNKNOWN, batch_digests, item_digests
from lightning_pastacc.core.data.slices import Layout
from lightning_pastacc.core.data.sources import Source

type PastData = Dataset | DataLoader | Mapping[str, Dataset | DataLoader]


class Past(Dataset):
    """An immutable collection of named data sets. `given` also has the names of those that repeated another."""

    def __init__(
        self, sources: Mapping[str, Source], given: Sequence[str] = (), numbering: Numbering | None = None
    ) -> None:
        self.sources = dict(sources)
        self.places = {name: place for place, name in enumerate(dict.fromkeys([*given, *sources]))}  # dataloader_idx
        self.sizes = {name: len(source) for name, source in sources.items()}
        self.layout = Layout(self.sizes)
        self.in_order = list(self.sources.items())
        self._numbering = numbering  # of all its data sets, if `add` has worked it out
        if len(self) >= 2**31:
            raise ValueError(f"The past may hold up to 2**31 - 1 samples, not {len(self):,}. Give a part of it.")

    def __len__(self) -> int:
        return self.layout.total

    def add(self, given: Any, name: str | None = None) -> Past:
        """The past with one data set more, or a mapping of them. One that is there already changes nothing."""
        added = _named(given, name)
        sources = dict(self.sources)
        places = list(self.places)
        sizes = Counter([*self.sizes.values(), *(len(source) for _, source in added)])
        alike: dict[tuple[int, int], list[Source]] = defaultdict(list)

        def peers(source: Source) -> list[Source]:
            """Those that could be the same. A sample is read only where the sizes do not tell."""
            return alike[len(source), source.first_digest if sizes[len(source)] > 1 else 0]

        for source in sources.values():
            peers(source).append(source)
        for key, source in added:
            if not any(source.same_as(other) for other in peers(source)):
                if key in sources:
                    raise ValueError(
                        f"The past holds other data named {key!r}. Use a new name, or remove_past({key!r})."
                    )
                key = key or _free_name(sources)
                sources[key] = source
                peers(source).append(source)
            if key:
                places.append(key)
        unchecked = (key for key in sources if self._numbering is None or key not in self.sources)
        numbering = one_numbering(self._numbering or {}, {key: sources[key].dataset for key in unchecked})
        return Past(sources, places, numbering)

    def without(self, name: str) -> Past:
        sources = {key: source for key, source in self.sources.items() if key != name}
        return Past(sources, [key for key in self.places if key != name])

    def refreshed(self) -> Past:
        """The past with each data set at the length that it has now."""
        sources = {name: source.refreshed() for name, source in self.sources.items()}
        return self if sources == self.sources else Past(sources, list(self.places))

    def split(self, indices: np.ndarray) -> Iterator[tuple[str, Source, np.ndarray]]:
        """Ascending running indices as (name, source, rows), for each data set that they touch."""
        offsets = self.layout.offsets
        cuts = indices.searchsorted(offsets)
        for i in np.flatnonzero(np.diff(cuts)):
            yield *self.in_order[i], indices[cuts[i] : cuts[i + 1]] - offsets[i]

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


def _named(given: Any, name: str | None) -> list[tuple[str | None, Source]]:
    if isinstance(given, Mapping):
        return [pair for key, part in given.items() for pair in _named(part, str(key))]
    return [(name, Source.of(given))]


def _free_name(taken: Container[str]) -> str:
    return next(name for name in chain(["past"], (f"past_{i}" for i in count(2))) if name not in taken)
