"""Snapshots of a model's weights, and the difference ΔW between two of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import xxhash
from torch import Tensor

MASK = "@mask"


@dataclass(frozen=True, eq=False)
class Weights:
    """Parameters and buffers on the CPU, under the names of the plain model's `state_dict`.

    A pruned tensor is held as what it computes with. Its mask, named with `MASK`, is kept only to be put back.
    """

    tensors: dict[str, Tensor]

    @cached_property
    def plain(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if not name.endswith(MASK)}

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {name: xxhash.xxh3_64_hexdigest(_bytes(tensor)) for name, tensor in self.plain.items()}

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(sorted(self.hashes.items())).encode())

    def same_as(self, other: "Weights") -> bool:
        return self is other or self.fingerprint == other.fingerprint

    def changed_from(self, other: "Weights") -> list[str]:
        return [name for name, value in self.hashes.items() if other.hashes.get(name) != value]

    def diverged_from(self, other: "Weights") -> bool:
        """Whether a tensor that changed now holds NaN or infinity. Constant masks may hold -inf."""
        moved = (self.tensors[name] for name in self.changed_from(other))
        return any(not tensor.isfinite().all() for tensor in moved)

    def mismatch(self, other: "Weights") -> str | None:
        """The first layer that keeps these weights from being loaded in place of the others, in words."""
        for name in sorted(self.plain.keys() | other.plain.keys()):
            new, old = (tuple(w.tensors[name].shape) if name in w.tensors else "absent" for w in (self, other))
            if new != old:
                return f"{name} was {old} and is now {new}"
        return None


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def difference(before: Weights, after: Weights, names: Sequence[str], norms: Mapping[str, float]) -> dict[str, Tensor]:
    """ΔW for the named parameters, in float32 or better.

    A BatchNorm layer (`norms` maps its prefix to its epsilon) also changes through its running mean μ and deviation
    σ, which have no gradient. With the old μ and σ, the weight γ′σ/σ′ and the bias β′ + γ′(μ - μ′)/σ′ compute exactly
    what the new layer does, so these stand in for γ′ and β′.
    """

    def old(name: str) -> Tensor:
        return _wide(before.tensors[name])

    def new(name: str) -> Tensor:
        return _wide(after.tensors[name])

    steps = {name: new(name) - old(name) for name in names}
    for layer, eps in norms.items():
        if layer + "weight" in steps and layer + "bias" in steps:
            gain = new(layer + "weight") / (new(layer + "running_var") + eps).sqrt()
            widening = (old(layer + "running_var") + eps).sqrt() - (new(layer + "running_var") + eps).sqrt()
            steps[layer + "weight"] += gain * widening
            steps[layer + "bias"] += gain * (old(layer + "running_mean") - new(layer + "running_mean"))
    return steps


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
