"""Loading the weights that a folder has adopted."""

import os

from torch import nn

from lightning_pastacc.core.history.ledger import Ledger
from lightning_pastacc.core.history.store import StoreError
from lightning_pastacc.core.models.module import ModuleModel


def load_adopted[M: nn.Module](model: M, dirpath: str | os.PathLike, *, previous: bool = False) -> M:
    """Load the weights last adopted into a model, and return it.

    It reads the folder's checked copy. Unlike `load_state_dict(load_file("adopted.safetensors"))`, it also rebuilds
    packed weights and extra state that is not a tensor, and restores non-persistent buffers.

    Args:
        model: A module with the adopted model's layers.
        dirpath: The folder of a monitor or an engine that has a gate.
        previous: Load the weights that were adopted before those.

    Example:
        >>> import tempfile, torch
        >>> from lightning_pastacc import Gate, PastAccuracy
        >>> deployed = nn.Linear(3, 2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     PastAccuracy([(torch.ones(3), 1)], gate=Gate(max_drop=0.01), dirpath=folder).prepare(deployed)
        ...     load_adopted(nn.Linear(3, 2), folder).weight.equal(deployed.weight)
        True
    """
    state = Ledger(dirpath).current()
    earlier = state.adopted_before(state.history)
    weights = (earlier.weights if earlier else None) if previous else state.published
    if weights is None:
        which = "earlier adopted" if previous else "adopted"
        raise StoreError(f"{dirpath} holds no {which} weights. Give the dirpath of a monitor that has a gate.")
    live = ModuleModel(model)
    if layer := live.snapshot().mismatch(weights):
        raise ValueError(f"The model's layers differ from the adopted one's: {layer}. Build it as that one was built.")
    live.load(weights)
    return model
