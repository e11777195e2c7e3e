"""Derivatives of the live model's margins on past samples."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.evaluation.outputs import OutputKind, as_labels, as_logits
from lightning_pastacc.core.evaluation.reader import Batch, Collector, Reader
from lightning_pastacc.core.evaluation.scores import Scores

type Objective = Callable[[Tensor, Tensor], Tensor]  # from logits and labels to one value a sample
type AddGradient = Callable[[int, dict[str, Tensor | None], float], None]


class NotDifferentiable(RuntimeError):
    """No gradient comes back through the model. It is raised on every rank."""


class _Job(NamedTuple):
    """One backward pass of this rank."""

    positions: np.ndarray
    label: int
    factor: float


def gradients(
    reader: Reader,
    indices: np.ndarray,
    kind: OutputKind,
    labels: np.ndarray,
    multipliers: np.ndarray,
    objective: Objective,
    names: Sequence[str],
    add: AddGradient,
    batch_size: int | None = None,
) -> Scores:
    """Run one backward pass for each single-class batch, and call `add(label, gradient, factor)`.

    Gradient × factor is that of Σ multiplier × objective. The factor is kept out of the backward pass so that half
    precision does not overflow. The forward passes are not wasted: their scores are returned.

    No batch is larger than training's, and all are halved whenever memory runs out.
    """
    model = reader.model
    most = min(filter(None, [batch_size, model.backward_batch]), default=None)
    by_class = np.split(labels.argsort(kind="stable"), np.unique(labels, return_counts=True)[1].cumsum()[:-1])
    runs = [own[run] for own in by_class for run in reader.loader.cut(indices[own], model.ranks.world, most)]
    factors = (2.0 ** np.ceil(np.log2(multipliers[run].sum())) for run in runs)
    jobs = deque(_Job(reader.share(run), int(labels[run[0]]), factor) for run, factor in zip(runs, factors))
    collector = Collector(len(indices), kind)

    def total(batch: Batch, job: _Job) -> Tensor:
        logits = _logits(reader, batch, collector)[0]
        column = min(job.label, logits.shape[1] - 1)  # a model that has dropped the class is found out afterwards
        values = objective(logits, torch.full((len(logits),), column, device=logits.device))
        return (values * torch.from_numpy(multipliers[batch.positions] / job.factor).to(values)).sum()

    def run_jobs() -> str:
        """Returns why the first of the remaining jobs failed, or nothing."""
        for batch in reader.batches(indices, [job.positions for job in jobs], "GradSum"):
            try:
                with model.ranks.inside_model():
                    gradient = model.gradient(partial(total, batch, jobs[0]), names)
            except (RuntimeError, MemoryError) as error:
                return (
                    "memory ran out" if _is_out_of_memory(error) else f"the backward pass failed ({_first_line(error)})"
                )
            if all(tensor is None for tensor in gradient.values()) and not model.ranks.lockstep:
                return "no gradient reaches the parameters that train"
            job = jobs.popleft()
            try:
                with model.ranks.inside_model():
                    add(job.label, gradient, job.factor)
            except torch.OutOfMemoryError:
                return "the device has no room for it"
        return ""

    with model.ranks.together():
        while (why := run_jobs()) == "memory ran out" and len(jobs[0].positions) > 1:
            model.backward_batch = len(jobs[0].positions) // 2
            jobs = deque(job._replace(positions=part) for job in jobs for part in _cut(job, model.backward_batch))
        collector.flush()
    if why := next(filter(None, model.ranks.gather(why)), ""):
        raise NotDifferentiable(why)
    return reader.gather(collector)


def slopes(
    reader: Reader, indices: np.ndarray, kind: OutputKind, objective: Objective, direction: Mapping[str, Tensor]
) -> tuple[np.ndarray, Scores]:
    """(each sample's derivative of the objective along `direction`, its scores), by forward mode."""
    ranks = reader.ranks
    collector = Collector(len(indices), kind)
    found = torch.zeros(len(indices), dtype=torch.float64)

    def values(batch: Batch) -> Tensor:
        logits, targets = _logits(reader, batch, collector)
        return objective(logits, as_labels(targets)[: len(logits)].to(logits.device))

    with ranks.together():
        for batch in reader.batches(indices, reader.shares(indices)):
            found[batch.positions] = reader.model.slope(partial(values, batch), direction).cpu().double()
        collector.flush()
    ranks.sum(found)
    return found.numpy(), reader.gather(collector)


def _logits(reader: Reader, batch: Batch, collector: Collector) -> tuple[Tensor, Tensor]:
    """(differentiable logits without the filler, targets). The collector gets them too."""
    outputs, targets = reader.forward(batch.loaded)
    collector.add(batch, outputs.detach(), targets)
    return as_logits(outputs, collector.kind.probabilities)[: len(batch.positions)], targets


def _cut(job: _Job, size: int) -> list[np.ndarray]:
    return np.array_split(job.positions, max(1, math.ceil(len(job.positions) / size)))


def _is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an error class of its own."""
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
