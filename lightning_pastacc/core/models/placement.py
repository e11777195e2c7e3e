"""Where and how a model ran in its last fit, so that it can be measured in the same way outside one."""

from dataclasses import dataclass

import torch

TF32_EPSILON = 2**-10


@dataclass(frozen=True)
class Placement:
    device: str
    dtype: str  # that the forward pass computed in, such as "bfloat16"
    autocast: bool  # whether that came from mixed precision, and not from the weights
    batch_size: int | None = None  # of training
    forks: bool = False  # whether its processes were forked, which fails once the parent has used an accelerator

    def available_device(self) -> torch.device | None:
        """That device, or another of its kind, or `None` if this machine has none."""
        kind = self.device.split(":")[0]
        if kind == "cpu":
            return torch.device("cpu")
        count = _count(kind)
        return torch.device(kind, (torch.device(self.device).index or 0) % count) if count else None


def has_accelerator() -> bool:
    accelerator = torch._C._get_accelerator()  # the public call of some releases raises without one
    return accelerator.type != "cpu" and _count(accelerator.type) > 0


def _count(kind: str) -> int:
    """How many devices of a kind there are. Unlike `is_available`, this does not start CUDA."""
    return getattr(torch, kind).device_count() if hasattr(torch, kind) else 0


def epsilon_of(dtype: torch.dtype, device: torch.device) -> float:
    """The relative rounding error of a forward pass. Accelerators may multiply float32 with a 10-bit mantissa."""
    if dtype != torch.float32:
        return torch.finfo(dtype).eps
    if device.type != "cpu":
        return TF32_EPSILON
    try:
        setting = torch.get_float32_matmul_precision()
    except RuntimeError:  # the user has set `fp32_precision`, and torch no longer says what holds
        setting = "high"
    return {"high": TF32_EPSILON, "medium": torch.finfo(torch.bfloat16).eps}.get(setting, torch.finfo(dtype).eps)
