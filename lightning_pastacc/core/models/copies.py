"""Copies of tensors on the CPU. They never change, so all the snapshots of a frozen tensor share one."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

PIECE = 2**22  # elements; a larger tensor is hashed piece by piece, before it is copied

_copies: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()
_hashes = WeakTensorKeyDictionary()


def copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def shared_copy(name: str, tensor: Tensor) -> Tensor:
    """A copy of a tensor, or an earlier one of the same name and value.

    Only its bytes can tell: writes through `.data`, as in merging an adapter, leave no other sign.
    """
    copy = copy_to_cpu(tensor) if tensor.numel() <= PIECE else None
    hashed = _hash(map(copy_to_cpu, tensor.detach().reshape(-1).split(PIECE)) if copy is None else [copy])
    key = name, tensor.dtype, tensor.shape, hashed
    if (known := _copies.get(key)) is None:
        known = _copies[key] = copy_to_cpu(tensor) if copy is None else copy
        _hashes[known] = hashed
    return known


def hash_of(copy: Tensor) -> str:
    """A hash of a copy's bytes, taken once."""
    if copy not in _hashes:
        _hashes[copy] = _hash([copy])
    return _hashes[copy]


def _hash(pieces: Iterable[Tensor]) -> str:
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece.reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
