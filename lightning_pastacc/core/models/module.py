"""The `Model` for an `nn.Module` in one process. The plugin's adapters add what a Trainer needs."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from lightning_pastacc.core.models.entries import copy_to_cpu, flatten, is_dense, unflatten
from lightning_pastacc.core.models.model import Model
from lightning_pastacc.core.models.ranks import Ranks
from lightning_pastacc.core.models.structure import Structure, signature_of
from lightning_pastacc.core.models.weights import MASK, NON_PERSISTENT, Shapes, Weights

T = TypeVar("T")

_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def model_of(given: Any) -> Model:
    """Adapt a module or any other callable."""
    if isinstance(given, Model):
        return given
    if isinstance(given, nn.Module):
        return ModuleModel(given)
    if callable(given):
        return Model(given)
    raise TypeError(
        f"A model must be an nn.Module or a callable that returns logits, not a {type(given).__name__}. "
        "Wrap it in a function."
    )


class ModuleModel(Model):
    """Runs, restores and differentiates a module."""

    ignored_attributes = frozenset({"training"})  # they change without changing what the model predicts

    def __init__(self, module: nn.Module, ranks: Ranks | None = None, progress: bool | None = None) -> None:
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise ValueError("The model has lazy layers with no weights yet. Run one batch through it first.")
        self.module = module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module
        super().__init__(self.module, ranks, progress)
        self.device = next(chain(module.parameters(), module.buffers()), torch.empty(0)).device
        # The layers that the module has had while we watched it, so that a head that grew can be taken off again.
        self._structures: dict[Shapes, Structure] = {}
        self._shapes: Shapes | None = None
        self._packed = False

    # Predicting

    @property
    def may_quantise(self) -> bool:
        return self._packed or any(isinstance(layer, torch.jit.ScriptModule) for layer in self.module.modules())

    def transfer(self, batch: Any) -> Any:
        if hasattr(batch, "to"):
            return batch.to(self.device)
        if isinstance(batch, Mapping):
            return {key: self.transfer(value) for key, value in batch.items()}
        if isinstance(batch, list | tuple):
            parts = [self.transfer(part) for part in batch]
            return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
        return batch

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, leaving no trace: modes, generators, and the tensors that layers keep between calls."""
        present = set(self.module.modules())
        removed = {layer for structure in self._structures.values() for layer in structure.layers} - present
        layers = {layer: getattr(layer, "training", None) for layer in present | removed}
        kept = [(vars(layer), {k: v for k, v in vars(layer).items() if isinstance(v, Tensor)}) for layer in layers]
        with ExitStack() as stack:
            stack.enter_context(super().evaluating())
            if "torch._dynamo" in sys.modules:  # our ragged batches would recompile, and alter training's kernels
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                with suppress(NotImplementedError):  # what torch.export returns keeps the mode of its export
                    for layer in (self.module, *removed):
                        layer.eval()
                yield
            finally:
                for attributes, values in kept:
                    attributes.update(values)
                for layer, training in layers.items():
                    if training is not None:  # frozen TorchScript has no mode
                        layer.training = training
                torch.clear_autocast_cache()  # inside the caller's autocast, our casts would serve its training

    def signature(self) -> str | None:
        return f"{self.dtype} {signature_of(self.module, self.ignored_attributes)}"

    # Restoring

    def snapshot(self) -> Weights:
        tensors = self._read().tensors
        return Weights({name: t * tensors[name + MASK] if name + MASK in tensors else t for name, t in tensors.items()})

    def fits(self, weights: Weights) -> bool:
        """Call it after a `snapshot`."""
        return weights.shapes in self._structures

    def load(self, weights: Weights) -> None:
        if weights.shapes != self._shapes and weights.shapes in self._structures:
            self._structures[weights.shapes].put_back()
            self._shapes = weights.shapes
        with self.tensors() as live:
            for name, tensor in live.items():
                unpruned = name.endswith(MASK) and name not in weights.tensors  # a mask that came after these weights
                self.copy_in(tensor, torch.ones(tensor.shape) if unpruned else weights.tensors[name])
            others = self.other_entries(live)
        if changed := _changed(others, weights):
            self.load_entries(changed)
        for name, (layer, attribute) in self._non_persistent().items():
            for value in _changed({name: getattr(layer, attribute)}, weights).values():
                setattr(layer, attribute, value)
        torch.clear_autocast_cache()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        own = self._read()
        try:
            yield
        finally:
            self.load(own)

    def _read(self) -> Weights:
        """Copy all the state, with pruned tensors as they are held, and note the layers that it belongs to."""
        with self.tensors() as live:
            tensors = {name: self.copy_out(tensor) for name, tensor in live.items()}
            others = self.other_entries(live)
        others |= {name: getattr(layer, attribute) for name, (layer, attribute) in self._non_persistent().items()}
        for name, value in others.items():
            tensors |= flatten(name, value)
        weights = Weights(tensors)
        self._shapes = weights.shapes
        self._packed = weights.packed
        self._structures[weights.shapes] = Structure(self.module)
        return weights

    @contextmanager
    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """The live, dense parameters and persistent buffers, open for reading and writing."""
        live: dict[str, Tensor] = dict(self.module.named_parameters(remove_duplicate=False))
        for path, layer, attribute in self._buffers(persistent=True):
            live[path] = getattr(layer, attribute)
        yield self.by_name({path: tensor for path, tensor in live.items() if is_dense(tensor)})

    def other_entries(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """What the `state_dict` holds besides these tensors: extra state, and packed weights."""
        others = {name: value for name, value in self.by_name(self.module.state_dict()).items() if name not in tensors}
        addresses = {tensor.data_ptr() for tensor in tensors.values()} if others else set()
        return {name: v for name, v in others.items() if not (is_dense(v) and v.data_ptr() in addresses)}

    def load_entries(self, entries: Mapping[str, Any]) -> None:
        """Load some of the `other_entries`. Packed layers insist on getting all of theirs."""
        state = self.module.state_dict()
        state.update({path: entries[plain_name(path)] for path in state if plain_name(path) in entries})
        self.module.load_state_dict(state, strict=False)

    def copy_out(self, tensor: Tensor) -> Tensor:
        return copy_to_cpu(tensor)

    def copy_in(self, tensor: Tensor, value: Tensor) -> None:
        tensor.data.copy_(value)

    def _non_persistent(self) -> dict[str, tuple[nn.Module, str]]:
        buffers = self._buffers(persistent=False)
        return {plain_name(path) + NON_PERSISTENT: (layer, attribute) for path, layer, attribute in buffers}

    def _buffers(self, persistent: bool) -> Iterator[tuple[str, nn.Module, str]]:
        """(path, layer, attribute) of each buffer of one kind."""
        for path, layer in self.module.named_modules(remove_duplicate=False):
            for attribute, buffer in layer._buffers.items():
                if buffer is not None and persistent != (attribute in layer._non_persistent_buffers_set):
                    yield f"{path}.{attribute}".lstrip("."), layer, attribute

    def by_name(self, by_path: Mapping[str, T]) -> dict[str, T]:
        """Rename to the plain model's names, without what compiling, sharding, checkpointing and pruning add."""
        originals = [path.removesuffix("_orig") for path in by_path if path.endswith("_orig")]
        buffers = dict(self.module.named_buffers()) if originals else {}
        pruned = {stem + "_orig": stem for stem in originals if stem + "_mask" in buffers}
        pruned |= {stem + "_mask": stem + MASK for stem in pruned.values()}
        return {plain_name(pruned.get(path, path)): value for path, value in by_path.items()}

    # Differentiating. Nothing here is cached: pruning renames parameters during a fit, and a head may be replaced.

    @property
    def parameters(self) -> dict[str, Tensor]:
        return self.by_name(dict(self.module.named_parameters()))

    @property
    def norms(self) -> dict[str, Any]:
        layers = self.module.named_modules()
        return {plain_name(f"{path}."): layer for path, layer in layers if _has_statistics(layer)}

    def trainable(self) -> list[str]:
        """What trains, and the BatchNorm layers whose running statistics will move. No gradient passes int8 layers."""
        if self._packed:
            return []
        moving = {prefix + part for prefix, norm in self.norms.items() if norm.training for part in ("weight", "bias")}
        return [name for name, parameter in self.parameters.items() if parameter.requires_grad or name in moving]

    def gradient(self, objective: Callable[[], Tensor], names: Sequence[str]) -> dict[str, Tensor | None]:
        """Take it on stand-ins for the parameters, so no `.grad` is touched and no hook of DDP's or the user's runs."""
        leaves = {name: p.detach().requires_grad_(name in names) for name, p in self.parameters.items()}

        def backward() -> None:
            if (value := objective()).requires_grad:
                value.backward()

        with torch.enable_grad(), self.differentiable():
            self._call_with(leaves, backward)
        torch.clear_autocast_cache()
        return {name: leaves[name].grad for name in names}

    def differentiable(self) -> AbstractContextManager:
        """Switch cuDNN off for recurrent layers, for which it has no backward pass in eval mode."""
        recurrent = self.device.type == "cuda" and any(isinstance(m, nn.RNNBase) for m in self.module.modules())
        return torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()

    def slope(self, objective: Callable[[], Tensor], direction: Mapping[str, Tensor]) -> Tensor:
        with forward_ad.dual_level(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # torch's own use, on first call
            live = self.parameters
            duals = {name: forward_ad.make_dual(live[name].detach(), t.to(live[name])) for name, t in direction.items()}
            value, slope = forward_ad.unpack_dual(self._call_with(duals, objective))
            return torch.zeros_like(value) if slope is None else slope

    def _call_with(self, stand_ins: Mapping[str, Tensor], work: Callable[[], T]) -> T:
        paths = self.by_name({path: f"module.{path}" for path, _ in self.module.named_parameters()})
        swapped = {paths[name]: tensor for name, tensor in stand_ins.items()}
        return torch.func.functional_call(_Holder(self.module), swapped, (work,))


def plain_name(path: str) -> str:
    return _WRAPPERS.sub("", path.lstrip("."))


def _has_statistics(layer: nn.Module) -> bool:
    return "running_var" in layer._buffers and layer._buffers["running_var"] is not None


def _changed(entries: Mapping[str, Any], weights: Weights) -> dict[str, Any]:
    """The values that `weights` holds for those of these live entries that differ from them."""
    differing = (name for name, value in entries.items() if Weights(flatten(name, value)).changed_from(weights))
    return {name: unflatten(name, weights.tensors, entries[name]) for name in differing}


class _Holder(nn.Module):
    """Lets `functional_call` run any code, not only `forward`, while the module's parameters are swapped."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], T]) -> T:
        return work()
