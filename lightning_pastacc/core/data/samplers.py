"""Which of a data set's samples a loader stands for."""

from collections.abc import Callable, Iterable
from copy import copy
from itertools import chain
from typing import Any

import numpy as np
from torch.utils import data


def subset_of(batches: Any, length: int) -> np.ndarray | None:
    """The ascending indices that a batch sampler gives on all ranks together, or `None` for the whole data set."""
    if _is_distributed(batches):
        return _over_ranks(batches, length, chain.from_iterable)
    if type(batches) is data.BatchSampler or _is_distributed(getattr(batches, "sampler", None)):
        return _sampled(batches.sampler, length)
    return _fixed_draw(lambda: chain.from_iterable(batches))


def _sampled(sampler: Any, length: int) -> np.ndarray | None:
    if _is_distributed(sampler):
        inner = getattr(getattr(sampler, "dataset", None), "_sampler", None)  # Lightning's wrapper holds one
        return _over_ranks(sampler, length, iter) if inner is None else _sampled(inner, length)
    whole = type(sampler) in (data.SequentialSampler, data.RandomSampler) and not getattr(sampler, "replacement", False)
    if whole and len(sampler) == length:
        return None
    return _fixed_draw(lambda: sampler.indices if type(sampler) is data.SubsetRandomSampler else sampler)


def _is_distributed(sampler: Any) -> bool:
    """Many such samplers are no subclass of torch's, but all have its two attributes."""
    return hasattr(sampler, "num_replicas") and hasattr(sampler, "rank")


def _over_ranks(sampler: Any, length: int, flatten: Callable[[Any], Iterable[int]]) -> np.ndarray | None:
    """Put each rank's share together, without the padding that evens them out."""
    if type(sampler) is data.DistributedSampler and len(sampler.dataset) == length:  # type: ignore[arg-type]
        return None

    def share(rank: int) -> np.ndarray:
        other = copy(sampler)
        other.rank = rank
        if hasattr(other, "total_size"):  # without padding, the shares differ in size
            other.num_samples = len(range(rank, other.total_size, other.num_replicas))
        return _fixed_draw(lambda: flatten(other))

    shares = [share(rank) for rank in range(sampler.num_replicas)]
    union = np.unique(np.concatenate(shares))
    if len(union) > length - sampler.num_replicas:  # `drop_last` may drop a few
        return None
    if len(shares) > 1 and len(union) == len(shares[0]):
        raise ValueError(
            f"The past's {type(sampler).__name__} holds only this rank's share. "
            "Give a loader without it: the ranks share the past by themselves."
        )
    return union


def _fixed_draw(draw: Callable[[], Iterable[int]]) -> np.ndarray:
    first, second = (np.sort(np.fromiter(draw(), np.int64)) for _ in range(2))
    if not np.array_equal(first, second):
        raise ValueError("The past's sampler picks other samples on each pass. Use a fixed subset, or no sampler.")
    return first
