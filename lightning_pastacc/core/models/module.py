"""The `Model` for an `nn.Module` in one process. The plugin's adapters add what a Trainer needs."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.autograd import forward_ad

from lightning_pastacc.core.models.copies import shared_copy
from lightning_pastacc.core.models.entries import flatten, is_dense, unflatten
from lightning_pastacc.core.models.model import Model
from lightning_pastacc.core.models.names import buffers_of, by_name, plain_name
from lightning_pastacc.core.models.placement import Placement
from lightning_pastacc.core.models.ranks import Ranks
from lightning_pastacc.core.models.structure import Structure, signature_of
from lightning_pastacc.core.models.traces import Traces
from lightning_pastacc.core.models.weights import MASK, NON_PERSISTENT, Shapes, Weights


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
        self._is_int8 = any("nn.quantized" in type(layer).__module__ for layer in module.modules())  # so CPU only
        self.mixes_datasets = not self._is_int8
        self._own: Weights | None = None  # as it was read last
        self._traces: Traces | None = None  # while it is `evaluating`
        self._last_fit: Placement | None = None  # if it runs on that fit's kind of device

    # Predicting

    @property
    def may_quantise(self) -> bool:
        return self._packed

    @contextmanager
    def placed(self, last_fit: Placement | None) -> Iterator[None]:
        """Move a model that lies on the CPU, as Lightning leaves it, and move it back. A caller's autocast stands."""
        self.backward_batch = last_fit.batch_size if last_fit else None
        device = last_fit.available_device() if last_fit and not self._is_int8 else None
        with ExitStack() as stack:
            if last_fit and device:
                tensors = chain(self.module.parameters(), self.module.buffers())
                if device.type != "cpu" and not last_fit.forks and {t.device.type for t in tensors} == {"cpu"}:
                    stack.callback(self._move, self.device)
                    self._move(device)
                if self.device.type == device.type:
                    self._last_fit = last_fit
            yield

    def _move(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.module.to(device)
        self.device = device

    def precision(self) -> AbstractContextManager:
        fit = self._last_fit
        if fit and fit.autocast and not torch.is_autocast_enabled(self.device.type):
            return torch.autocast(self.device.type, getattr(torch, fit.dtype))
        return nullcontext()

    def transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return _moved(self.convert(batch), self.device)

    def convert(self, batch: Any) -> Any:
        """Give float inputs the weights' dtype, if the last fit ran in that one throughout."""
        fit = self._last_fit
        if fit is None or fit.autocast or fit.dtype == "float32" or getattr(torch, fit.dtype) != self.dtype:
            return batch
        dtype = self.dtype
        return apply_to_collection(batch, Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode. Afterwards the module has the weights of its last `snapshot`, and the attributes it came with."""
        own = self._own or self._read()
        with ExitStack() as stack:
            stack.enter_context(super().evaluating())
            if "torch._dynamo" in sys.modules:  # our ragged batches would recompile, and alter training's kernels
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._traces = self.traces()
            stack.callback(self._undo_passes, own, self._traces)
            self.enter_eval()
            yield

    def traces(self) -> Traces:
        """Note all that a pass may change."""
        return Traces(self.layers())

    def layers(self) -> set[nn.Module]:
        """The module's layers, with those that it has had before."""
        return {*self.module.modules(), *(layer for known in self._structures.values() for layer in known.layers)}

    def enter_eval(self) -> None:
        """Go to eval mode by way of train mode, in which layers drop what they have cached of earlier weights."""
        with suppress(NotImplementedError):  # what torch.export returns keeps the mode of its export
            self.module.train()
            self.module.eval()
        for layer in self.module.modules():
            if "observer_enabled" in layer._buffers and hasattr(layer, "disable_observer"):
                _freeze(layer)

    def leave_eval(self) -> None:
        with suppress(NotImplementedError):
            self.module.train()

    def _undo_passes(self, own: Weights, traces: Traces) -> None:
        self._traces = None
        if self.ranks.out_of_step:  # a sharded model's weights are reached only together with the other ranks
            return
        try:
            self.leave_eval()
        finally:
            self._reset(own, traces)

    def _reset(self, weights: Weights, traces: Traces) -> None:
        """Undo all that the passes did to the module, and give it these weights."""
        traces.put_back()
        self.put_layers_back(weights.shapes)
        self._copy_in_all(weights)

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
        if self._traces is None:
            if weights.shapes != self._shapes:
                self.put_layers_back(weights.shapes)
            self._copy_in_all(weights)
            self._own = None
        else:  # a layer may have merged or cached its weights on entering eval mode
            self.leave_eval()
            self._reset(weights, self._traces)
            self.enter_eval()

    def put_layers_back(self, shapes: Shapes) -> None:
        if shapes in self._structures:
            self._structures[shapes].put_back()
            self._shapes = shapes

    def _copy_in_all(self, weights: Weights) -> None:
        with self.tensors() as live:
            for name, tensor in live.items():
                unpruned = name.endswith(MASK) and name not in weights.tensors  # a mask that came after these weights
                self.copy_in(tensor, torch.ones(tensor.shape) if unpruned else weights.tensors[name])
            others = self.other_entries(live)
        if changed := _changed(others, weights):
            self.load_entries(changed)
        for name, (layer, attribute) in self._non_persistent().items():
            live_value = getattr(layer, attribute)
            if is_dense(live_value) and name in weights.tensors:
                self.copy_in(live_value, weights.tensors[name])
            else:
                setattr(layer, attribute, unflatten(name, weights.tensors, live_value))
        torch.clear_autocast_cache()  # inside the caller's autocast, our casts would serve its training

    def _read(self) -> Weights:
        """Copy all the state, with pruned tensors as they are held, and note the layers that it belongs to."""
        with self.tensors() as live:
            tensors = {name: shared_copy(name, self.whole(tensor)) for name, tensor in live.items()}
            others = self.other_entries(live)
        others |= {name: getattr(layer, attribute) for name, (layer, attribute) in self._non_persistent().items()}
        for name, value in others.items():
            tensors |= flatten(name, value)
        weights = Weights(tensors)
        self._own = weights
        self._shapes = weights.shapes
        self._packed = weights.packed
        self._structures[weights.shapes] = Structure(self.module)
        return weights

    @contextmanager
    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """The live, dense parameters and persistent buffers, open for reading and writing."""
        live: dict[str, Tensor] = dict(self.module.named_parameters(remove_duplicate=False))
        for path, layer, attribute in buffers_of(self.module, persistent=True):
            live[path] = getattr(layer, attribute)
        yield by_name(self.module, {path: tensor for path, tensor in live.items() if is_dense(tensor)})

    def other_entries(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """What the `state_dict` holds besides these tensors: extra state, and packed weights."""
        entries = by_name(self.module, self.module.state_dict())
        others = {name: value for name, value in entries.items() if name not in tensors}
        addresses = {tensor.data_ptr() for tensor in tensors.values()} if others else set()
        return {name: v for name, v in others.items() if not (is_dense(v) and v.data_ptr() in addresses)}

    def load_entries(self, entries: Mapping[str, Any]) -> None:
        """Load some of the `other_entries`. Packed layers insist on getting all of theirs."""
        state = self.module.state_dict()
        state.update({path: entries[plain_name(path)] for path in state if plain_name(path) in entries})
        self.module.load_state_dict(state, strict=False)

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a live tensor, of which this rank may hold a shard."""
        return tensor

    def copy_in(self, tensor: Tensor, value: Tensor) -> None:
        if tensor.shape != value.shape:  # a buffer that its layer has resized
            tensor.data = value.to(tensor.device, copy=True)
        elif 0 not in tensor.stride() or tensor.is_contiguous():  # an expanded one cannot be written to
            tensor.data.copy_(value)

    def _non_persistent(self) -> dict[str, tuple[nn.Module, str]]:
        buffers = buffers_of(self.module, persistent=False)
        return {plain_name(path) + NON_PERSISTENT: (layer, attribute) for path, layer, attribute in buffers}

    # Differentiating. Nothing here is cached: pruning renames parameters during a fit, and a head may be replaced.

    @property
    def parameters(self) -> dict[str, Tensor]:
        return by_name(self.module, dict(self.module.named_parameters()))

    @property
    def norms(self) -> dict[str, Any]:
        layers = self.module.named_modules()
        return {plain_name(f"{path}."): layer for path, layer in layers if _has_statistics(layer)}

    @property
    def linear_layers(self) -> dict[str, nn.Linear]:
        return {plain_name(f"{path}."): m for path, m in self.module.named_modules() if isinstance(m, nn.Linear)}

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

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """Switch cuDNN off for recurrent layers, for which it has no backward pass in eval mode."""
        recurrent = any(isinstance(m, nn.RNNBase) for m in self.module.modules())
        enabled = torch.backends.cudnn.enabled  # `cudnn.flags` raises once `fp32_precision` has been set
        torch.backends.cudnn.enabled = enabled and not recurrent
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = enabled

    def slope(self, objective: Callable[[], Tensor], direction: Mapping[str, Tensor]) -> Tensor:
        with forward_ad.dual_level(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script` is not supported")  # torch's own use, on first call
            live = self.parameters
            duals = {name: forward_ad.make_dual(live[name].detach(), t.to(live[name])) for name, t in direction.items()}
            value, slope = forward_ad.unpack_dual(self._call_with(duals, objective))
            return torch.zeros_like(value) if slope is None else slope

    def _call_with[T](self, stand_ins: Mapping[str, Tensor], work: Callable[[], T]) -> T:
        paths = by_name(self.module, {path: f"module.{path}" for path, _ in self.module.named_parameters()})
        swapped = {paths[name]: tensor for name, tensor in stand_ins.items()}
        return torch.func.functional_call(_Holder(self.module), swapped, (work,))


def _moved(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _moved(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [_moved(part, device) for part in batch]
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    return batch


def _freeze(quantiser: Any) -> None:
    """Keep quantisation-aware training's observer from learning the past. One that has seen nothing rounds nothing."""
    quantiser.disable_observer()
    lowest = getattr(getattr(quantiser, "activation_post_process", None), "min_val", None)
    if lowest is not None and not lowest.isfinite().any():
        quantiser.disable_fake_quant()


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

    def forward[T](self, work: Callable[[], T]) -> T:
        return work()
