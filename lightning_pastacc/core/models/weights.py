"""Snapshots of a model's weights, and the difference ΔW between two of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import xxhash
from torch import Tensor

from lightning_pastacc.core.models.copies import hash_of
from lightning_pastacc.core.models.entries import OPAQUE, TREE

MASK = "@mask"
NON_PERSISTENT = "@non_persistent"
EXTRA_STATE = "_extra_state"  # the last part of such an entry's name, by torch's convention

Shapes = frozenset[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True, eq=False)
class Weights:
    """A model's whole `state_dict` as dense CPU tensors, under the plain model's names.

    A pruned tensor is held as what it computes with. Its mask and the non-persistent buffers, named with `MASK` and
    `NON_PERSISTENT`, are kept only to be put back: they are not published, and are no part of the fingerprint.
    """

    tensors: dict[str, Tensor]

    @cached_property
    def published(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.tensors.items() if not name.endswith(MASK) and NON_PERSISTENT not in name}

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {name: hash_of(tensor) for name, tensor in self.tensors.items()}

    @cached_property
    def fingerprint(self) -> str:
        hashes = sorted((name, self.hashes[name]) for name in self.published)
        return xxhash.xxh3_128_hexdigest(repr(hashes).encode())

    @cached_property
    def shapes(self) -> Shapes:
        """The layers that a model must have to take these weights. Extra state may be of any size."""
        fixed = (name for name in self.published if EXTRA_STATE not in name and not name.endswith(TREE))
        return frozenset((name, tuple(self.tensors[name].shape)) for name in fixed)

    @cached_property
    def packed(self) -> bool:
        """Whether some weights are not ordinary tensors, as in an int8 model."""
        return any(name.endswith(TREE) and EXTRA_STATE not in name for name in self.published)

    @property
    def lacking(self) -> list[str]:
        """The entries of the `state_dict` that could not be copied."""
        return [name.removesuffix(OPAQUE) for name in self.published if name.endswith(OPAQUE)]

    def same_as(self, other: Weights) -> bool:
        return self is other or self.hashes == other.hashes

    def changed_from(self, other: Weights) -> list[str]:
        return [name for name, value in self.hashes.items() if other.hashes.get(name) != value]

    def diverged_from(self, other: Weights, names: Collection[str]) -> bool:
        """Whether one of these tensors has a NaN or an infinity that is new. A mask may hold -inf all along."""
        for name in self.changed_from(other):
            new = self.tensors[name]
            if name not in names or new.sum().isfinite():  # far quicker than a test of each value
                continue
            old = other.tensors.get(name)
            comparable = old is not None and old.shape == new.shape
            if (~new.isfinite() & (new != old) if comparable else new.isnan()).any():
                return True
        return False

    def shaken(self, names: Collection[str], epsilon: float) -> Weights:
        """These weights, with each value of the named tensors off by a random share of up to `epsilon`."""
        generator = torch.Generator().manual_seed(0)

        def shake(tensor: Tensor) -> Tensor:
            factors = torch.empty(tensor.shape, dtype=torch.float32).uniform_(
                1 - epsilon, 1 + epsilon, generator=generator
            )
            return (tensor * factors).to(tensor.dtype)

        chosen = {name: t for name, t in self.tensors.items() if name in names and t.is_floating_point()}
        return Weights(self.tensors | {name: shake(tensor) for name, tensor in chosen.items()})

    def mismatch(self, other: Weights) -> str | None:
        """The first layer in which these weights differ from the others in shape, in words."""
        if self.shapes == other.shapes:
            return None
        name = min(self.shapes ^ other.shapes)[0]
        return f"{name} was {dict(other.shapes).get(name, 'absent')} and is now {dict(self.shapes).get(name, 'absent')}"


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

    deltas = {name: new(name) - old(name) for name in names}
    for layer, eps in norms.items():
        if layer + "weight" in deltas and layer + "bias" in deltas:
            gain = new(layer + "weight") / (new(layer + "running_var") + eps).sqrt()
            widening = (old(layer + "running_var") + eps).sqrt() - (new(layer + "running_var") + eps).sqrt()
            deltas[layer + "weight"] += gain * widening
            deltas[layer + "bias"] += gain * (old(layer + "running_mean") - new(layer + "running_mean"))
    return deltas


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
