"""What a pass may change in a module besides its tensors' values: modes, flags, counters and caches."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from copy import copy
from typing import Any

from torch import nn

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training", "_non_persistent_buffers_set"}
_CONTAINERS = (list, set, dict, OrderedDict, defaultdict)
_WRAPPERS = ("FullyShardedDataParallel", "DistributedDataParallel")  # they set themselves up in their first pass


class Traces:
    """The layers' attributes now, by reference, and the content of those that are lists, dicts or sets.

    `others` are further containers that a pass may change.
    """

    def __init__(self, layers: Iterable[nn.Module], others: Iterable[Any] = ()) -> None:
        self._modes = {layer: layer.training for layer in layers}
        self._attributes = [(vars(m), dict(vars(m))) for m in self._modes if type(m).__name__ not in _WRAPPERS]
        self._trains = [(p, p.requires_grad) for layer in self._modes for p in layer.parameters(recurse=False)]
        values = (value for _, saved in self._attributes for name, value in saved.items() if name not in _TORCHS_OWN)
        self._containers: list[Any] = [
            (value, copy(value)) for value in (*values, *others) if type(value) in _CONTAINERS
        ]

    def put_back(self) -> None:
        for attributes, saved in self._attributes:
            for name in attributes.keys() - saved.keys():
                del attributes[name]
            attributes.update(saved)
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for layer, training in self._modes.items():
            layer.training = training
        for parameter, trains in self._trains:
            if parameter.requires_grad != trains:  # a layer's `train` may freeze some
                parameter.requires_grad_(trains)
