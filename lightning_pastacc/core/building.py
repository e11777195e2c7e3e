"""Making a baseline, and bringing a stored one up to date."""

import logging
from dataclasses import replace

import numpy as np
import torch

from lightning_pastacc.core.accumulating import accumulate, has_gradients, with_empty_gradients
from lightning_pastacc.core.baseline import Baseline
from lightning_pastacc.core.margins import LIMIT, Reading
from lightning_pastacc.core.measuring import Measurer
from lightning_pastacc.core.weights import Weights

REPLAY, REPLAY_EACH = 256, 4  # samples to replay in all, and at least of each data set


def first(measurer: Measurer, weights: Weights) -> Baseline:
    """A baseline that assumes nothing."""
    reader, sizes = measurer.reader, measurer.past.sizes
    measurer.use(weights)
    classes = reader.inspect()
    reader.check_repeatable(list(sizes))
    reading = reader.read(measurer.past.indices(list(sizes)), "Past: baseline")
    return Baseline(weights, sizes, reading, classes, reader.probabilities, str(measurer.backend.dtype))


def swept(measurer: Measurer, base: Baseline, weights: Weights) -> Baseline:
    """The full pass, under other weights. The paper's GradSum runs every sample too, so it comes along."""
    everything, moved = measurer.past.indices(list(base.sizes)), replace(base, weights=weights, gradients=None)
    if measurer.method.draws:
        return replace(moved, reading=measurer.reread(base, weights, everything, "Past: full pass"))
    moved = with_empty_gradients(measurer, moved)
    return replace(moved, reading=accumulate(measurer, moved, everything, np.random.default_rng(0)))


def refreshed(measurer: Measurer, base: Baseline, rng: np.random.Generator) -> Baseline:
    """The baseline of the same weights on today's past, measuring only what is missing or no longer true."""
    past = measurer.past
    kept = [name for name, size in past.sizes.items() if base.sizes.get(name) == size]
    precision = str(measurer.backend.dtype)
    if not kept or base.precision != precision or not _replays(measurer, base, kept, rng):
        why = "the past has changed" if base.precision == precision else f"it is in {base.precision}, not {precision}"
        logging.getLogger(__name__).warning("Measuring the baseline again: %s.", why)
        return first(measurer, base.weights)
    if kept == list(base.sizes) == list(past.sizes):
        return base
    added = [name for name in past.sizes if name not in kept]
    measurer.reader.check_repeatable(added)
    new = {name: measurer.read(base.weights, past.indices([name]), "Past: new data") for name in added}
    grown = base.with_parts({name: new[name] if name in new else base.parts[name] for name in past.sizes})
    if grown.gradients is None or len(kept) < len(base.sizes) or not has_gradients(measurer, grown):
        return replace(grown, gradients=None)
    if added:
        grown = replace(grown, gradients=grown.gradients.copy())
        accumulate(measurer, grown, past.indices(added), rng)
    return grown


def _replays(measurer: Measurer, base: Baseline, names: list[str], rng: np.random.Generator) -> bool:
    """Whether some samples of each data set still give the margins and labels that the baseline holds."""
    rows, starts = {}, dict(zip(measurer.past.sizes, measurer.past.offsets))
    for name in names:
        size = base.sizes[name]
        share = max(REPLAY_EACH, REPLAY * size // len(base.reading))
        rows[name] = np.sort(rng.choice(size, min(size, share), replace=False))
    stored = Reading.join([base.parts[name][rows[name]] for name in names])
    now = measurer.read(base.weights, np.concatenate([starts[name] + rows[name] for name in names]))
    a, b = (torch.from_numpy(np.where(r.margins > -LIMIT, r.margins, 0)) for r in (stored, now))
    # Half precision needs a wide tolerance for single samples, which a small shift of all must not hide in.
    tolerance, errors = measurer.reader.rounding(a), (a - b).abs()
    return np.array_equal(stored.labels, now.labels) and bool(
        errors.max() <= tolerance and errors.mean() <= tolerance / 8
    )
