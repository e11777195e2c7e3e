"""What a model's last layer takes in, noted while samples run anyway. That layer's GradSum needs nothing more."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pastacc.core.models.model import Model

MAX_VALUES = 2**24  # that are noted on the whole past, at two bytes each
GOLDEN = 0x9E3779B1  # 2³² / φ, whose multiples spread evenly and follow no period in the data


@dataclass(frozen=True)
class Head:
    """A model's last linear layer with one output for each class."""

    layer: nn.Linear
    names: tuple[str, ...]  # of its weight, and of its bias if it has one

    @classmethod
    def of(cls, model: Model, trainable: Sequence[str], classes: int) -> Head | None:
        """That layer, if there is one that trains."""
        for prefix, layer in reversed(model.linear_layers.items()):
            if max(2, layer.out_features) == classes and prefix + "weight" in trainable:
                return cls(
                    layer, tuple(prefix + part for part in ("weight", "bias") if prefix + part in model.parameters)
                )
        return None

    def share(self, total: int) -> float:
        """Of a past of this size, the share of samples whose features there is room for."""
        return min(1.0, MAX_VALUES / self.layer.in_features / total)

    def has_room_for(self, indices: np.ndarray, total: int) -> np.ndarray:
        """Which of these samples are in that share."""
        return indices.astype(np.uint32) * np.uint32(GOLDEN) < self.share(total) * 2.0**32


@dataclass(frozen=True, eq=False)
class Features:
    """The last layer's inputs for the samples at `indices`, in any order."""

    indices: np.ndarray
    values: Tensor

    @classmethod
    def pick(cls, parts: Sequence[Features], indices: np.ndarray) -> Tensor:
        """The values for these ascending indices, all of which the parts hold."""
        values = torch.zeros(len(indices), parts[0].values.shape[1], dtype=torch.float32)
        for part in parts:
            wanted = np.flatnonzero(np.isin(part.indices, indices))
            values[indices.searchsorted(part.indices[wanted])] = part.values[torch.from_numpy(wanted)].float()
        return values


class Tap:
    """Notes the features during one read of `indices`. They stay zero if the layer does not run on each sample."""

    def __init__(self, head: Head, indices: np.ndarray, total: int) -> None:
        self.head = head
        self.wanted = head.has_room_for(indices, total)
        self.positions = np.flatnonzero(self.wanted)
        self.indices = indices[self.positions]
        # One block, since small pieces that outlive their batches keep the allocator from reusing the batches' memory.
        self.values = torch.zeros(len(self.indices), head.layer.in_features, dtype=torch.bfloat16)
        self.latest: tuple[Tensor, Tensor] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(layer: nn.Module, arguments: tuple[Any, ...], outputs: Tensor) -> None:
            self.latest = (arguments[0], outputs) if arguments else None

        with self.head.layer.register_forward_hook(note):
            yield

    def add(self, positions: np.ndarray, logits: Tensor) -> None:
        """Take the batch that has just run: the samples at these positions in the read, and the model's outputs."""
        latest = self.latest
        self.latest = None
        rows = np.flatnonzero(self.wanted[positions])
        if latest is None or not len(rows) or latest[1].shape[:1] + latest[1].shape[-1:] != logits.shape:
            return
        inputs, outputs = (tensor.reshape(len(logits), -1, tensor.shape[-1]) for tensor in latest)
        # A language model scores every token, and returns one token's scores.
        token = (outputs - logits[:, None].to(outputs)).abs().sum(2).argmin(1)
        chosen = torch.from_numpy(rows).to(inputs.device)
        places = torch.from_numpy(self.positions.searchsorted(positions[rows])).to(inputs.device)
        self.values = self.values.to(inputs.device)
        self.values[places] = inputs[chosen, token[chosen]].bfloat16()

    def features(self, model: Model) -> Features:
        """Put all ranks' notes together."""
        values = self.values.cpu()
        model.ranks.sum(values)
        return Features(self.indices, values)
