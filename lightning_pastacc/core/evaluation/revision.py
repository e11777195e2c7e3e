"""Carrying stored results over to today's data, by the samples' digests.

A sample that is the same, or has only moved, keeps its result. One that was edited or appended leaves a gap: it is
nobody's loss. But if most inputs of a data set have changed and its labels have not, then these are the same samples
through another pipeline. They keep their results too, so that what the new pipeline does to them counts as a change.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from lightning_pastacc.core.data.digests import UNKNOWN
from lightning_pastacc.core.data.slices import Layout
from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.scores import Scores

SAME_LABELS = 0.25  # labels count as unchanged if they differ at most this often, relative to shuffled ones


class DataChanged(ValueError):
    """Samples of these data sets are not those that the stored results were taken on."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(
            f"The samples of {sorted(names)} differ between reads. Give a past that stays the same during an update."
        )
        self.names = set(names)


def shrunk(evaluation: Evaluation, layout: Layout) -> set[str]:
    """The data sets that have lost samples, so that the stored rows may have moved."""
    return {name for name, size in evaluation.layout.sizes.items() if layout.sizes.get(name, size) < size}


def through_another_pipeline(evaluation: Evaluation, today: Mapping[str, Scores]) -> set[str]:
    """The data sets of which most inputs have changed, and the labels have not."""
    names = set()
    for name in today.keys() & evaluation.highest_labels.keys():
        rows = evaluation.rows(name)
        stored = evaluation.scores[evaluation.parts.spans[name]]
        inside = rows < len(today[name])
        changed = inside & ~np.isin(_keys(stored), _keys(today[name]))
        if 2 * changed.sum() > inside.sum():
            labels = stored.labels[changed]
            if_shuffled = 1 - np.square(np.unique(labels, return_counts=True)[1] / len(labels)).sum()
            if np.mean(labels != today[name].labels[rows[changed]]) <= SAME_LABELS * if_shuffled:
                names.add(name)
    return names


def revised(evaluation: Evaluation, layout: Layout, today: Mapping[str, Scores], piped: Collection[str]) -> Evaluation:
    """The evaluation in today's `layout`.

    `today` has the labels and digests of whole data sets that may have changed, and `piped` names those among them
    that come through another pipeline. The others are taken to be the same, or to have grown at the end.
    """
    spare = [evaluation.spare]
    in_place = {}
    for name in today.keys() & evaluation.layout.sizes.keys():
        rows = evaluation.rows(name)
        stored = evaluation.scores[evaluation.parts.spans[name]]
        there = today[name][rows.clip(max=len(today[name]) - 1)]
        same = stored.labels == there.labels if name in piped else stored.same_samples(there)
        same &= rows < len(today[name])
        in_place[name] = rows[same], replace(stored[same], digests=there.digests[same])
        spare.append(stored[~same])
    parts, left = _found_again(Scores.join(spare), today, in_place)
    new = evaluation.with_parts(layout, parts)

    def gaps(of: Evaluation, name: str) -> int:
        return of.layout.sizes[name] - of.parts.sizes[name]

    changed = sum(gaps(new, name) - gaps(evaluation, name) for name in evaluation.layout.sizes.keys() & layout.sizes)
    return replace(new, spare=left, changed=max(0, evaluation.changed + changed))


def _found_again(
    spare: Scores, today: Mapping[str, Scores], in_place: Mapping[str, tuple[np.ndarray, Scores]]
) -> tuple[dict[str, tuple[np.ndarray, Scores]], Scores]:
    """(each data set's rows and results, with those of the `spare` samples that stand elsewhere now; the rest)."""
    spare = spare[spare.digests != UNKNOWN]
    spare = spare[_keys(spare).argsort()]
    keys = _keys(spare)
    used = np.zeros(len(spare), bool)
    parts = {}
    for name, samples in today.items():
        rows, scores = in_place.get(name, (np.empty(0, np.int32), Scores.zeros(0)))
        moved = np.isin(_keys(samples), keys)
        moved[rows] = False
        found = keys.searchsorted(_keys(samples[moved]))
        used[found] = True
        rows = np.concatenate([rows, np.flatnonzero(moved)])
        order = rows.argsort()
        parts[name] = rows[order], Scores.join([scores, spare[found]])[order]
    return parts, spare[~used]


def _keys(scores: Scores) -> np.ndarray:
    """One number for each sample's input and label."""
    return scores.labels.astype(np.int64) << 32 | scores.digests
