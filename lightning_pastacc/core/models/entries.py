"""Any entry of a `state_dict` as dense tensors, so that it can be hashed and stored without a pickle.

A dense tensor keeps its name. Any other entry NAME, such as extra state or packed int8 weights, becomes a JSON tree
in the bytes of `NAME@json`, and the tensors `NAME@0`, `NAME@1`, ... that the tree refers to.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pastacc.core.models.copies import shared_copy

TREE = "@json"
OPAQUE = "@opaque"  # marks an entry that only a pickle could hold


class _Opaque(Exception):
    pass


def is_dense(value: Any) -> bool:
    """Whether safetensors can hold it as it is. A DTensor is gathered first, so it counts."""
    if not isinstance(value, Tensor) or value.is_quantized or value.is_complex() or value.is_meta:
        return False
    wraps_others = hasattr(value, "__tensor_flatten__") and not hasattr(value, "full_tensor")
    return value.layout == torch.strided and not wraps_others


def flatten(name: str, value: Any) -> dict[str, Tensor]:
    """Copy one entry to dense CPU tensors."""
    if is_dense(value):
        return {name: shared_copy(name, value)}
    parts: dict[str, Tensor] = {}

    def keep(tensor: Tensor) -> int:
        part = f"{name}@{len(parts)}"
        parts[part] = shared_copy(part, tensor)
        return len(parts) - 1

    try:
        tree = json.dumps(_encode(value, keep))
    except _Opaque:
        return {name + OPAQUE: torch.zeros(1, dtype=torch.uint8)}
    return {name + TREE: torch.frombuffer(bytearray(tree.encode()), dtype=torch.uint8).clone(), **parts}


def unflatten(name: str, tensors: Mapping[str, Tensor], live: Any) -> Any:
    """Rebuild one entry, or return its `live` value if `tensors` lacks it. Classes are taken from the live value."""
    if name in tensors:
        return tensors[name].to(live.device if isinstance(live, Tensor) else "cpu", copy=True)
    if name + TREE not in tensors:
        return live
    tree = json.loads(tensors[name + TREE].numpy().tobytes())
    return _decode(tree, lambda number: tensors[f"{name}@{number}"].clone(), live)


def _encode(value: Any, keep: Callable[[Tensor], int]) -> list[Any]:
    """[kind, content] for a value."""
    if type(value) in (type(None), bool, int, float, str):
        return ["plain", value]
    if isinstance(value, Tensor):
        return _encode_tensor(value, keep)
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array" if isinstance(value, np.ndarray) else "number", keep(torch.from_numpy(np.array(value)))]
    if isinstance(value, torch.ScriptObject):  # the packed cells of an int8 LSTM
        return ["script", _encode(value.__getstate__(), keep)]
    if isinstance(value, Mapping):
        return ["dict", [[_encode(key, keep), _encode(part, keep)] for key, part in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [_encode(part, keep) for part in value]]
    if isinstance(value, set):
        return ["set", [_encode(part, keep) for part in sorted(value, key=repr)]]
    if is_dataclass(value):
        return ["dataclass", {f.name: _encode(getattr(value, f.name), keep) for f in fields(value) if f.init}]
    raise _Opaque


def _encode_tensor(tensor: Any, keep: Callable[[Tensor], int]) -> list[Any]:
    if is_dense(tensor):
        return ["tensor", keep(tensor)]
    if hasattr(tensor, "__tensor_flatten__"):  # torchao's quantised weights
        return ["wrapper", {name: _encode(getattr(tensor, name), keep) for name in tensor.__tensor_flatten__()[0]}]
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        return ["per tensor", _encode((tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()), keep)]
    if tensor.is_quantized:
        grid = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()
        return ["per channel", _encode((tensor.int_repr(), *grid), keep)]
    if tensor.is_complex():
        return ["complex", keep(torch.view_as_real(tensor.resolve_conj()))]
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return ["sparse", _encode((tensor.indices(), tensor.values(), list(tensor.shape)), keep)]
    raise _Opaque


def _decode(tree: list[Any], part: Callable[[int], Tensor], live: Any) -> Any:
    kind, content = tree

    def decode(branch: list[Any], like: Any = None) -> Any:
        return _decode(branch, part, like)

    def attributes() -> dict[str, Any]:
        return {name: decode(branch, getattr(live, name)) for name, branch in content.items()}

    def on_device(tensor: Tensor) -> Tensor:
        return tensor.to(live.device) if isinstance(live, Tensor) else tensor

    match kind:
        case "plain":
            return content
        case "tensor":
            return on_device(part(content))
        case "complex":
            return on_device(torch.view_as_complex(part(content)))
        case "sparse":
            return on_device(torch.sparse_coo_tensor(*decode(content), check_invariants=True))
        case "per tensor":
            return torch._make_per_tensor_quantized_tensor(*decode(content))
        case "per channel":
            return torch._make_per_channel_quantized_tensor(*decode(content))
        case "wrapper":
            return live.__tensor_unflatten__(attributes(), live.__tensor_flatten__()[1], live.shape, live.stride())
        case "dataclass":
            return replace(live, **attributes())
        case "dtype":
            return getattr(torch, content)
        case "bytes":
            return bytes.fromhex(content)
        case "array":
            return part(content).numpy()
        case "number":
            return part(content).numpy()[()]
        case "script":
            packed = torch.ScriptObject.__new__(torch.ScriptObject)
            packed.__setstate__(decode(content))  # type: ignore[attr-defined]
            return packed
        case "dict":
            known = live if isinstance(live, Mapping) else {}
            return {decode(key): decode(branch, known.get(decode(key))) for key, branch in content}
        case _:
            known_parts = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
            container = {"list": list, "tuple": tuple, "set": set}[kind]
            return container(decode(branch, known_parts.get(i)) for i, branch in enumerate(content))
