"""The one seam between the maths and a live model. This backend serves a plain module in one process."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from lightning_pastacc.core.randomness import isolated_generators
from lightning_pastacc.core.ranks import Ranks
from lightning_pastacc.core.weights import MASK, Weights

T = TypeVar("T")

_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class Backend:
    def __init__(self, model: nn.Module, ranks: Ranks | None = None, progress: bool | None = None) -> None:
        """`progress=None` shows bars on a terminal only."""
        self.model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self.ranks = ranks or Ranks()
        self.progress = self.ranks.leader and progress
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("The model has lazy layers with no weights yet. Run one batch through it first.")

    # Running the model

    @cached_property
    def device(self) -> torch.device:
        return next(self.model.parameters(), torch.empty(0)).device

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the forward pass computes in."""
        with self.precision():
            if torch.is_autocast_enabled(self.device.type):
                return torch.get_autocast_dtype(self.device.type)
        return next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)

    def precision(self) -> AbstractContextManager:
        return nullcontext()

    def transfer(self, batch: Any) -> Any:
        if hasattr(batch, "to"):
            return batch.to(self.device)
        if isinstance(batch, Mapping):
            return {key: self.transfer(value) for key, value in batch.items()}
        if isinstance(batch, list | tuple):
            parts = [self.transfer(part) for part in batch]
            return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
        return batch

    def run(self, predict: Callable[[Any, Any], T], batch: Any) -> T:
        batch = self.transfer(batch)
        with self.precision():
            return predict(self.model, batch)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, leaving no trace: modes, generators, and the tensors that layers keep between calls."""
        kept = [
            (vars(module), {k: v for k, v in vars(module).items() if k == "training" or isinstance(v, Tensor)})
            for module in self.model.modules()
        ]
        with ExitStack() as stack:
            for context in (isolated_generators(self.device), torch.inference_mode(False), torch.no_grad()):
                stack.enter_context(context)
            if "torch._dynamo" in sys.modules:  # our ragged batches would recompile, and alter training's kernels
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                self.model.eval()
                yield
            finally:
                for attributes, values in kept:
                    attributes.update(values)
                torch.clear_autocast_cache()  # inside the caller's autocast, our casts would serve its training

    # Derivatives

    def gradient(self, objective: Callable[[], Tensor], names: Sequence[str]) -> dict[str, Tensor | None]:
        """This rank's share of the gradient of a scalar.

        It is taken on stand-ins for the parameters, so no `.grad` is touched and no hook of DDP's or the user's runs.
        """
        leaves = {name: p.detach().requires_grad_(name in names) for name, p in self.parameters.items()}

        def backward() -> None:
            if (value := objective()).requires_grad:
                value.backward()

        with torch.enable_grad(), self.differentiable():
            self._call_with(leaves, backward)
        torch.clear_autocast_cache()
        return {name: leaves[name].grad for name in names}

    def differentiable(self) -> AbstractContextManager:
        """cuDNN's recurrent layers have no backward pass in eval mode."""
        return torch.backends.cudnn.flags(enabled=False) if self._recurrent else nullcontext()

    def slope(self, objective: Callable[[], Tensor], direction: Mapping[str, Tensor]) -> Tensor:
        """The derivative of each output along `direction`. Raises NotImplementedError if a layer has none."""
        with forward_ad.dual_level(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # torch's own use, on first call
            live = self.parameters
            duals = {name: forward_ad.make_dual(live[name].detach(), t.to(live[name])) for name, t in direction.items()}
            value, slope = forward_ad.unpack_dual(self._call_with(duals, objective))
            return torch.zeros_like(value) if slope is None else slope

    def _call_with(self, stand_ins: Mapping[str, Tensor], work: Callable[[], T]) -> T:
        paths = self.by_name({path: f"model.{path}" for path, _ in self.model.named_parameters()})
        swapped = {paths[name]: tensor for name, tensor in stand_ins.items()}
        return torch.func.functional_call(_Holder(self.model), swapped, (work,))

    @cached_property
    def _recurrent(self) -> bool:
        return any(isinstance(module, nn.RNNBase) for module in self.model.modules())

    # Weights

    @property
    def parameters(self) -> dict[str, Tensor]:
        """Not cached: pruning renames them during a fit."""
        return self.by_name(dict(self.model.named_parameters()))

    def by_name(self, by_path: Mapping[str, T]) -> dict[str, T]:
        """Under the plain model's names, without what compiling, sharding, checkpointing and pruning add."""
        stems = (path.removesuffix("_mask") for path, _ in self.model.named_buffers() if path.endswith("_mask"))
        pruned = {stem + "_orig": stem for stem in stems if stem + "_orig" in by_path}
        pruned |= {stem + "_mask": stem + MASK for stem in pruned.values()}
        return {plain_name(pruned.get(path, path)): value for path, value in by_path.items()}

    @cached_property
    def norms(self) -> dict[str, nn.Module]:
        """The layers with running statistics, by the prefix of their tensors' names."""
        modules = self.model.named_modules()
        tracking = ((path, m) for path, m in modules if isinstance(getattr(m, "running_var", None), Tensor))
        return {plain_name(f"{path}."): module for path, module in tracking}

    def trainable(self) -> list[str]:
        """What GradSum covers: what trains, and the BatchNorm layers whose running statistics will move."""
        moving = {layer + part for layer, m in self.norms.items() if m.training for part in ("weight", "bias")}
        return [name for name, p in self.parameters.items() if p.requires_grad or name in moving]

    @contextmanager
    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """The live parameters and persistent buffers, open for reading and writing."""
        live: dict[str, Tensor] = dict(self.model.named_parameters(remove_duplicate=False))
        for path, module in self.model.named_modules(remove_duplicate=False):
            buffers = module.named_buffers(recurse=False, remove_duplicate=False)
            live |= {
                f"{path}.{name}".lstrip("."): b for name, b in buffers if name not in module._non_persistent_buffers_set
            }
        yield self.by_name(live)

    def copy_out(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def copy_in(self, tensor: Tensor, value: Tensor) -> None:
        tensor.data.copy_(value)

    def _read(self) -> dict[str, Tensor]:
        with self.tensors() as live:
            return {name: self.copy_out(tensor) for name, tensor in live.items()}

    def snapshot(self) -> Weights:
        tensors = self._read()
        return Weights({n: t * tensors[n + MASK] if n + MASK in tensors else t for n, t in tensors.items()})

    def load(self, weights: Weights) -> None:
        with self.tensors() as live:
            for name, tensor in live.items():
                unpruned = name.endswith(MASK) and name not in weights.tensors  # a mask that came after these weights
                self.copy_in(tensor, torch.ones(tensor.shape) if unpruned else weights.tensors[name])
        torch.clear_autocast_cache()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever is loaded inside, the model leaves with the weights that it came with."""
        own = Weights(self._read())
        try:
            yield
        finally:
            self.load(own)


def plain_name(path: str) -> str:
    return _WRAPPERS.sub("", path.lstrip("."))


class _Holder(nn.Module):
    """Lets `functional_call` run any code, not only `forward`, while the model's parameters are swapped."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()
