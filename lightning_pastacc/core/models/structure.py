"""What a module is besides the values of its tensors: its layers, and their settings."""

from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType
from typing import Any

import xxhash
from torch import nn


class Structure:
    """The layers and tensors that a module holds now, by reference, so that they can be put back in it."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = layers = list(module.modules())
        tables: list[Any] = [table for layer in layers for table in (layer._modules, layer._parameters, layer._buffers)]
        self._tables = [(table, dict(table)) for table in tables]
        self._sizes = [(layer, layer.out_features) for layer in layers if isinstance(layer, nn.Linear)]
        self._storage = [(parameter, parameter.data) for parameter in module.parameters()]

    def put_back(self) -> None:
        for table, content in self._tables:
            table.clear()
            table.update(content)
        for layer, out_features in self._sizes:
            layer.out_features = out_features
        for parameter, data in self._storage:
            if parameter.shape != data.shape:  # it was grown in place
                parameter.data = data


def signature_of(module: nn.Module, ignored: Collection[str]) -> str:
    """Digest each layer's class, hooks, flags, names, factors and functions. It holds within one process.

    Whole numbers are left out, since most of those that change are counters.
    """
    parts: list[Any] = []
    for layer in module.modules():
        settings = [(name, _setting(value)) for name, value in vars(layer).items() if name not in ignored]
        hooks = len(layer._forward_pre_hooks), len(layer._forward_hooks)
        parts.append((id(type(layer)), hooks, [setting for setting in settings if setting[1] is not None]))
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _setting(value: Any) -> Any:
    """The value if it looks like a setting, such as an adapter's switch, its name or its scaling; else `None`."""
    if isinstance(value, bool | str | float | FunctionType | BuiltinFunctionType):
        return value
    if type(value) in (list, dict) and 0 < len(value) <= 16:
        parts = value.values() if isinstance(value, dict) else value
        return value if all(isinstance(part, bool | str | float) for part in parts) else None
    return None
