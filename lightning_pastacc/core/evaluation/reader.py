"""Running the live model on past samples, shared among ranks."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_pastacc.core.data.batches import Loaded, Loader
from lightning_pastacc.core.data.past import Past
from lightning_pastacc.core.evaluation.features import Tap
from lightning_pastacc.core.evaluation.metrics import scores_of
from lightning_pastacc.core.evaluation.outputs import OutputKind, as_labels, as_logits, check_shapes
from lightning_pastacc.core.evaluation.predict import Predict, default_predict
from lightning_pastacc.core.evaluation.replay import INT8_EPSILON
from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.models.model import Model

MAX_PENDING_BATCHES = 64
MAX_PENDING_VALUES = 2**20


class Batch(NamedTuple):
    """This rank's share of a run of samples."""

    positions: np.ndarray  # among the indices that were asked for
    loaded: Loaded


class Reader:
    """Reads samples at the past's running indices, which must ascend. `kind` says how to read the model's outputs."""

    def __init__(self, past: Past, model: Model, predict: Predict) -> None:
        self.past = past
        self.model = model
        self.predict = predict
        self.ranks = model.ranks
        self.loader = Loader(past, mix=model.mixes_datasets, singles=model.backward_batch == 1)
        self._columns = 0  # of the latest outputs
        self._dtype = torch.float32
        self._beyond_unit = False  # whether the latest read took a value outside [0, 1] for a probability

    def read(
        self, indices: np.ndarray, kind: OutputKind, title: str = "", most: int | None = None, tap: Tap | None = None
    ) -> Scores:
        """Run one forward pass for each sample, in batches of the loaders' sizes or at `most`."""
        collector = Collector(len(indices), kind)
        with self.ranks.together(), tap.listening() if tap else nullcontext():
            for batch in self.batches(indices, self.shares(indices, most), title):
                with self.ranks.inside_model():
                    outputs, targets = self.forward(batch.loaded)
                collector.add(batch, outputs, targets)
                if tap:
                    tap.add(batch.positions, outputs)
            collector.flush()
        return self.gather(collector)

    def digests(self, indices: np.ndarray) -> np.ndarray:
        """Load the samples for their digests, and run nothing."""
        digests = np.zeros(len(indices), np.uint32)
        runs = self.loader.cut(indices, ranks=1)
        with self.ranks.together():
            for run, loaded in zip(runs, self.loader.load([indices[run] for run in runs]), strict=True):
                digests[run] = loaded.digests[: len(run)]
        return digests

    def outputs(self, plan: list[np.ndarray], careful: bool = False) -> list[tuple[Tensor, Tensor]]:
        """(outputs, targets) on the CPU, for each array of indices. Every rank runs them all.

        With `careful`, the default predict refuses what it could read in two ways.
        """
        predict = partial(default_predict, careful=True) if careful and self.predict is default_predict else None
        found = []
        with self.ranks.together():
            for indices, loaded in zip(plan, self.ranks.in_step(self.loader.load(plan)), strict=True):
                outputs, targets = self.forward(loaded, predict)
                found.append((outputs[: len(indices)].float().cpu(), targets[: len(indices)].cpu()))
        self._beyond_unit = False
        return found

    def as_last_seen(self, kind: OutputKind) -> OutputKind:
        """The kind, with the classes and the precision of the latest outputs. Probabilities lie in [0, 1]."""
        epsilon = max(self.model.epsilon, torch.finfo(self._dtype).eps)
        is_int8 = kind.epsilon == INT8_EPSILON and self.model.may_quantise
        probabilities = kind.probabilities and not self._beyond_unit
        return OutputKind(max(2, self._columns), probabilities, INT8_EPSILON if is_int8 else epsilon)

    def forward(self, loaded: Loaded, predict: Predict | None = None) -> tuple[Tensor, Tensor]:
        """(outputs, targets) of one batch."""
        returned = self.model.run(predict or self.predict, loaded.content, loaded.dataloader_idx)
        outputs, targets = check_shapes(returned, len(loaded.digests))
        self._columns = outputs.shape[1]
        self._dtype = outputs.dtype
        return outputs, targets

    def share(self, run: np.ndarray) -> np.ndarray:
        """This rank's part of a run of positions."""
        return run[self.ranks.rank :: self.ranks.world]

    def shares(self, indices: np.ndarray, most: int | None = None) -> list[np.ndarray]:
        """This rank's part of each batch that the indices are cut into."""
        return [self.share(run) for run in self.loader.cut(indices, self.ranks.world, most)]

    def batches(self, indices: np.ndarray, shares: list[np.ndarray], title: str = "") -> Iterator[Batch]:
        """Load this rank's shares. In place of an empty one it runs a filler, to stay in step with the others."""
        plan = [indices[share] if len(share) else indices[:1] for share in shares]
        loaded: Any = self.ranks.in_step(self.loader.load(plan))
        if title and self.model.progress is not False:
            disable = False if self.model.progress else None
            loaded = tqdm(loaded, title, len(plan), leave=False, delay=1, unit="batch", disable=disable)
        return (Batch(share, batch) for share, batch in zip(shares, loaded, strict=True))

    def gather(self, collector: Collector) -> Scores:
        """Put all ranks' scores together."""
        scores = collector.scores
        self._beyond_unit = collector.kind.probabilities and self.ranks.any(collector.beyond_unit)
        for column in (scores.labels, scores.margins, scores.rivals, scores.digests.view(np.int32)):
            self.ranks.sum(torch.from_numpy(column))
        return scores


class Collector:
    """Turns outputs into `Scores` many batches at a time, since each turn waits for the device."""

    def __init__(self, size: int, kind: OutputKind) -> None:
        self.scores = Scores.zeros(size)
        self.kind = kind
        self.pending: list[tuple[np.ndarray, np.ndarray, Tensor, Tensor]] = []
        self.target_columns = 0
        self.beyond_unit = False

    def add(self, batch: Batch, outputs: Tensor, targets: Tensor) -> None:
        is_full = len(self.pending) >= min(MAX_PENDING_BATCHES, MAX_PENDING_VALUES / outputs.numel())
        if is_full or targets.shape[1] != self.target_columns:
            self.flush()
        self.target_columns = targets.shape[1]
        if size := len(batch.positions):
            own = outputs[:size].clone()  # a view would keep its whole base alive
            self.pending.append((batch.positions, batch.loaded.digests[:size], own, targets[:size]))

    def flush(self) -> None:
        if self.pending:
            positions, digests, outputs, targets = zip(*self.pending)
            joined = torch.cat(outputs).cpu()
            self.beyond_unit |= self.kind.probabilities and bool(((joined < 0) | (joined > 1)).any())
            logits = as_logits(joined, self.kind.probabilities)
            part = scores_of(logits, as_labels(torch.cat(targets).cpu()), np.concatenate(digests))
            self.scores.put(np.concatenate(positions), part)
            self.pending.clear()
