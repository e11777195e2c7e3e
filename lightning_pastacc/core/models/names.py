"""The plain model's names for tensors, without what compiling, sharding, checkpointing and pruning add."""

import re
from collections.abc import Iterator, Mapping

from torch import nn

from lightning_pastacc.core.models.weights import MASK

_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def plain_name(path: str) -> str:
    return _WRAPPERS.sub("", path.lstrip("."))


def by_name[T](module: nn.Module, by_path: Mapping[str, T]) -> dict[str, T]:
    """Rename values that are keyed by their paths in the module."""
    originals = [path.removesuffix("_orig") for path in by_path if path.endswith("_orig")]
    buffers = dict(module.named_buffers()) if originals else {}
    pruned = {stem + "_orig": stem for stem in originals if stem + "_mask" in buffers}
    pruned |= {stem + "_mask": stem + MASK for stem in pruned.values()}
    return {plain_name(pruned.get(path, path)): value for path, value in by_path.items()}


def buffers_of(module: nn.Module, persistent: bool) -> Iterator[tuple[str, nn.Module, str]]:
    """(path, layer, attribute) of each buffer of one kind."""
    for path, layer in module.named_modules(remove_duplicate=False):
        for attribute, buffer in layer._buffers.items():
            if buffer is not None and persistent != (attribute in layer._non_persistent_buffers_set):
                yield f"{path}.{attribute}".lstrip("."), layer, attribute
