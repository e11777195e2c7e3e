"""The past in a bounded number of cells, so that no work after training grows with it."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from lightning_pastacc.core.margins import Reading
from lightning_pastacc.core.tally import Groups

MAX_PAIRS = 512
MAX_CELLS = 16384
CHUNK = 2**18


@dataclass(frozen=True, eq=False)
class Cells:
    """Samples of one class, one rival and one band of margin form a cell.

    Only the commonest (class, rival) pairs are told apart; the others have the rival `groups.classes`.
    """

    groups: Groups
    order: np.ndarray  # the past's indices, cell after cell, shuffled within each
    size: np.ndarray
    label: np.ndarray
    rival: np.ndarray
    pair: np.ndarray
    margin: np.ndarray  # the cell's mean
    nearer: np.ndarray  # the share of the past that is nearer to the boundary
    members: sparse.csr_array  # groups × cells: how many samples they share

    @property
    def right(self) -> np.ndarray:
        return self.margin > 0

    @classmethod
    def of(cls, reading: Reading, groups: Groups) -> "Cells":
        keys = _pair_keys(reading, groups.classes)
        bands = int(np.clip(MAX_CELLS // (2 * len(keys)), 6, 64))
        ranks = np.unique(np.geomspace(min(8, len(reading)), len(reading), bands).astype(int))
        edges = np.sort(np.abs(reading.margins))[ranks[:-1]]
        width = 2 * len(ranks)

        ids = np.empty(len(reading), np.min_scalar_type(len(keys) * width))
        total = np.zeros(len(keys) * width)
        for start in range(0, len(reading), CHUNK):  # in pieces, to keep the int64 temporaries small
            part = reading[start : start + CHUNK]
            band = edges.searchsorted(np.abs(part.margins))
            band = np.where(part.right, len(ranks) + band, len(ranks) - 1 - band)
            ids[start : start + CHUNK] = _pairs(part, keys, groups.classes) * width + band
            total += np.bincount(ids[start : start + CHUNK], part.margins, len(total))

        spans = zip(groups.offsets, groups.offsets[1:])
        by_dataset = sparse.vstack(
            [sparse.csr_array(np.bincount(ids[a:b], minlength=len(total))[None]) for a, b in spans]
        )
        size = np.asarray(by_dataset.sum(0)).ravel()
        used = np.flatnonzero(size)
        pair, band = np.divmod(used, width)
        label, rival = np.divmod(keys[pair], groups.classes + 1)
        by_class = sparse.csr_array((size[used], (label, np.arange(len(used)))), (groups.classes, len(used)))
        members = sparse.vstack(
            [sparse.csr_array(size[None, used]), by_class, by_dataset.tocsr()[:, used]], "csr", float
        )
        nearer = np.concatenate([ranks[::-1], ranks])[band] / len(reading)

        order = np.arange(len(reading), dtype=np.min_scalar_type(len(reading)))
        np.random.default_rng(0).shuffle(order)  # a systematic draw must not resonate with a period in the data
        order = order[ids[order].argsort(kind="stable")]
        return cls(groups, order, size[used], label, rival, pair, total[used] / size[used], nearer, members)


def _pair_keys(reading: Reading, classes: int) -> np.ndarray:
    """Ascending class × (classes + 1) + rival, for the commonest pairs and for each class's rest."""
    some = reading[:: max(1, len(reading) // CHUNK) | 1]
    keys, counts = np.unique(_keys(some.labels, some.rivals, classes), return_counts=True)
    common = keys[np.argsort(-counts, kind="stable")[:MAX_PAIRS]]
    return np.union1d(common, _keys(np.unique(reading.labels), classes, classes))


def _pairs(reading: Reading, keys: np.ndarray, classes: int) -> np.ndarray:
    own = _keys(reading.labels, reading.rivals, classes)
    return keys.searchsorted(np.where(np.isin(own, keys), own, _keys(reading.labels, classes, classes)))


def _keys(labels: np.ndarray, rivals: np.ndarray | int, classes: int) -> np.ndarray:
    return labels.astype(np.int64) * (classes + 1) + rivals
