"""The past in a bounded number of strata, so that no work after training grows with it."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from lightning_pastacc.core.data.slices import Slices
from lightning_pastacc.core.evaluation.scores import Scores

MAX_PAIRS = 512
MAX_STRATA = 16384
AGES = (1, 6)  # in updates: where the later bands begin
CHUNK = 2**18


@dataclass(frozen=True, eq=False)
class Strata:
    """Samples of one band of age, one class, one rival and one band of margin form a stratum, sorted in that order.

    Only the commonest (class, rival) pairs are told apart; the others have the rival `slices.classes`.
    """

    slices: Slices
    order: np.ndarray  # the samples, stratum after stratum, shuffled within each
    size: np.ndarray
    label: np.ndarray
    rival: np.ndarray
    pair: np.ndarray
    age: np.ndarray  # its band; 0 for a model's own results
    margin: np.ndarray  # the stratum's mean
    nearer: np.ndarray  # the share of the samples that are nearer to the boundary
    members: sparse.csr_array  # slices × strata: how many samples they share

    def __len__(self) -> int:
        return len(self.size)

    @property
    def right(self) -> np.ndarray:
        return self.margin > 0

    @classmethod
    def of(cls, scores: Scores, slices: Slices, ages: np.ndarray | None) -> Strata:
        keys = _pair_keys(scores, slices.classes)
        groups = len(keys) if ages is None else (1 + len(AGES)) * len(keys)
        bands = int(np.clip(MAX_STRATA // (2 * groups), 6, 64))
        nearest = max(len(scores) // (16 * bands), min(8, len(scores)))
        ranks = np.unique(np.geomspace(nearest, len(scores), bands).astype(int))
        edges = np.sort(np.abs(scores.margins))[ranks[:-1]]
        width = 2 * len(ranks)

        ids = np.empty(len(scores), np.min_scalar_type(groups * width))
        total = np.zeros(groups * width)
        for start in range(0, len(scores), CHUNK):  # in pieces, to keep the int64 temporaries small
            part = scores[start : start + CHUNK]
            band = edges.searchsorted(np.abs(part.margins))
            band = np.where(part.right, len(ranks) + band, len(ranks) - 1 - band)
            group = _pairs(part, keys, slices.classes)
            if ages is not None:
                group += len(keys) * np.digitize(ages[start : start + CHUNK], AGES)
            ids[start : start + CHUNK] = group * width + band
            total += np.bincount(ids[start : start + CHUNK], part.margins, len(total))

        counts = (_counts(ids[span], len(total)) for span in slices.datasets.spans.values())
        by_dataset = sparse.vstack([sparse.csr_array(count[None]) for count in counts])
        size = np.asarray(by_dataset.sum(0)).ravel()
        used = np.flatnonzero(size)
        group, band = divmod(used, width)
        age, pair = divmod(group, len(keys))
        label, rival = divmod(keys[pair], slices.classes + 1)
        by_class = sparse.csr_array((size[used], (label, np.arange(len(used)))), (slices.classes, len(used)))
        members = sparse.vstack(
            [sparse.csr_array(size[None, used]), by_class, by_dataset.tocsr()[:, used]], "csr", float
        )
        nearer = np.concatenate([ranks[::-1], ranks])[band] / len(scores)

        order = _grouped(ids, size)
        return cls(slices, order, size[used], label, rival, pair, age, total[used] / size[used], nearer, members)


def _counts(ids: np.ndarray, levels: int) -> np.ndarray:
    parts = (np.bincount(ids[start : start + CHUNK], minlength=levels) for start in range(0, len(ids), CHUNK))
    return sum(parts, np.zeros(levels, np.int64))


def _grouped(ids: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The positions in the order of their ids, by a counting sort. `sizes` counts each id.

    They are shuffled first, since a systematic draw must not resonate with a period in the data.
    """
    shuffled = np.arange(len(ids), dtype=np.min_scalar_type(len(ids)))
    np.random.default_rng(0).shuffle(shuffled)
    order = np.empty_like(shuffled)
    free = sizes.cumsum() - sizes  # each id's next place
    for part in np.split(shuffled, range(CHUNK, len(ids), CHUNK)):
        part = part[ids[part].argsort(kind="stable")]
        counts = np.bincount(ids[part], minlength=len(sizes))
        order[np.arange(len(part)) + (free - counts.cumsum() + counts).repeat(counts)] = part
        free += counts
    return order


def _pair_keys(scores: Scores, classes: int) -> np.ndarray:
    """Ascending class × (classes + 1) + rival, for the commonest pairs and for each class's rest."""
    some = scores[:: max(1, len(scores) // CHUNK) | 1]
    keys, counts = np.unique(_keys(some.labels, some.rivals, classes), return_counts=True)
    common = keys[np.argsort(-counts, kind="stable")[:MAX_PAIRS]]
    return np.union1d(common, _keys(np.unique(scores.labels), classes, classes))


def _pairs(scores: Scores, keys: np.ndarray, classes: int) -> np.ndarray:
    own = _keys(scores.labels, scores.rivals, classes)
    return keys.searchsorted(np.where(np.isin(own, keys), own, _keys(scores.labels, classes, classes)))


def _keys(labels: np.ndarray, rivals: np.ndarray | int, classes: int) -> np.ndarray:
    return labels.astype(np.int64) * (classes + 1) + rivals
