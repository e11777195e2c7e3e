"""Seven numbers for each layer's weights, and seven for its biases."""

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

STATISTICS = ("mean", "variance", "p0", "p25", "p50", "p75", "p100")
SHARDED = "Each process holds only a shard of these weights, so their statistics would be wrong. Use DDP or one device."
CHUNK = 1 << 20


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that have parameters of their own, in the order of `weight_statistics`."""
    return {name: module for name, module in model.named_modules() if list(module.parameters(recurse=False))}


def weight_statistics(model: nn.Module) -> np.ndarray:
    """An array of layers × (weights, biases) × (mean, variance, percentiles 0, 25, 50, 75 and 100).

    A layer's biases are its parameters with "bias" in their name, and its weights are the rest. All seven are
    NaN where there is nothing to measure: no bias, a lazy layer that has not run, or a value that is not finite.

    >>> weight_statistics(nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))).shape
    (2, 2, 7)
    """
    if FullyShardedDataParallel.fsdp_modules(model) or any(isinstance(p, DTensor) for p in model.parameters()):
        raise ValueError(SHARDED)
    rows = [_summary(_values(layer, biases)) for layer in named_layers(model).values() for biases in (False, True)]
    return np.reshape(rows, (-1, 2, len(STATISTICS)))


def _values(layer: nn.Module, biases: bool) -> np.ndarray:
    """A flat copy, in float32 or better."""
    parts = [
        parameter.detach().cpu().flatten()
        for name, parameter in layer.named_parameters(recurse=False)
        if ("bias" in name) == biases and not nn.parameter.is_lazy(parameter)
    ]
    return torch.cat([torch.empty(0, dtype=torch.float32), *parts]).numpy()


def _summary(values: np.ndarray) -> np.ndarray:
    """Sorts in place and sums in float64 chunks, so a huge layer costs one copy. `torch.quantile` refuses those."""
    values.sort()
    if not len(values) or not np.isfinite(values[[0, -1]]).all():
        return np.full(len(STATISTICS), np.nan)
    mean = values.mean(dtype=np.float64)
    squares = sum(
        np.square(values[i : i + CHUNK].astype(np.float64) - mean).sum() for i in range(0, len(values), CHUNK)
    )
    positions = np.linspace(0, len(values) - 1, 5)
    below, above = (values[side(positions).astype(int)].astype(np.float64) for side in (np.floor, np.ceil))
    return np.array([mean, squares / len(values), *(below + positions % 1 * (above - below))])
