"""A 32-bit digest of each sample as its data set returns it. It tells changed data from a changed model."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Number
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

UNKNOWN = 0  # stands for a digest that was not taken; no sample has it
NARROW = 512  # bytes, up to which a product with `KEYS` is quicker than a call for each sample
KEYS = np.array([xxh3_64_intdigest(b"", seed) | 1 for seed in range(NARROW + 1)], np.uint64)


def batch_digests(batch: Any, size: int) -> np.ndarray:
    """Digest each sample of a batch that `default_collate` has stacked. This is far quicker than item by item."""
    digests = np.zeros(size, np.uint64)
    for column in _columns(batch):
        if isinstance(column, np.ndarray) and column.shape[1] <= NARROW:  # multiply-shift hashing
            words = column if column.shape[1] % 4 else column.view(np.uint32)
            own = words @ KEYS[: words.shape[1]]
        else:
            own = np.fromiter(map(xxh3_64_intdigest, column), np.uint64, size)
        digests = (digests + own + 1) * KEYS[-1]
    return _shortened(digests)


def item_digests(items: list[Any]) -> np.ndarray:
    """Digest each of a list of samples."""
    digests = []
    for item in items:
        hasher = xxh3_64()
        _feed(hasher, item)
        digests.append(hasher.intdigest())
    return _shortened(np.array(digests, np.uint64))


def _shortened(digests: np.ndarray) -> np.ndarray:
    return (digests >> 32).astype(np.uint32).clip(UNKNOWN + 1)


def _columns(batch: Any) -> Iterator[Any]:
    """For each field of the samples, its bytes in each of them."""
    if isinstance(batch, Tensor):
        yield _bytes(batch).reshape(len(batch), -1)
    elif isinstance(batch, Mapping):
        for key in sorted(batch, key=str):
            yield from _columns(batch[key])
    elif len(batch) and isinstance(batch[0], str | bytes):
        yield [repr(text).encode() for text in batch]
    else:
        for part in batch:
            yield from _columns(part)


def _feed(hasher: xxh3_64, value: Any) -> None:
    """Add a value's content. An object of an unknown kind adds nothing, since its `repr` may be an address."""
    if isinstance(value, Tensor):
        hasher.update(_bytes(value).data)
    elif isinstance(value, str | bytes | Number | PathLike):
        hasher.update(repr(value).encode())
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            _feed(hasher, value[key])
    elif isinstance(value, list | tuple):
        if set(map(type, value)) <= {int, float, str}:  # token ids, in one call
            hasher.update(repr(value).encode())
        else:
            for part in value:
                _feed(hasher, part)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        _feed(hasher, value.tolist())
    elif hasattr(value, "tobytes"):  # arrays and Pillow's images
        hasher.update(value.tobytes())
    elif is_dataclass(value):
        _feed(hasher, [getattr(value, field.name) for field in fields(value)])
    elif hasattr(value, "to_dict"):  # graphs, and rows of a table
        _feed(hasher, value.to_dict())


def _bytes(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().to_dense().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()  # a lone element may keep any stride
