"""Noticing that other weights, such as a moving average, are swapped in only while the Trainer evaluates."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_pastacc.core.evaluation.evaluator import agreed_snapshot
from lightning_pastacc.core.models.model import Model
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.plugin.compat import is_a, overrides

HOOKS = ("on_validation_start", "on_validation_epoch_start")
# They swap nothing, or else leave the average in the model when training ends.
HARMLESS = ("ProgressBar", "Timer", "DeviceStatsMonitor", "ThroughputMonitor", "WeightAveraging", "PastAccuracyMonitor")
TENSORS = 8  # how many parameters are watched,
VALUES = 64  # and how many values of each


class SwapWatch:
    """Compares the weights that the Trainer's own validation runs with those that train. It calls no hook.

    It is active only if one of the `candidates`, the callbacks and the module, does something when validation starts.
    """

    def __init__(self, candidates: Iterable[object] = ()) -> None:
        owners = (owner for owner in candidates if not is_a(owner, *HARMLESS))
        self.suspects = [type(owner).__name__ for owner in owners if any(overrides(owner, hook) for hook in HOOKS)]
        self._training: dict[str, Tensor] = {}  # a few of the values that train
        self._swapped_in: Weights | None = None  # as the latest validation to swap had them
        self._is_current = False  # whether no step has followed that one

    def see_training(self, module: nn.Module) -> None:
        """Call it after each step, and before the sanity check. It does not wait for the device."""
        if self.suspects:
            trainable = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
            self._training = {name: _glimpse(p).clone() for name, p in trainable[:: 1 + len(trainable) // TENSORS]}
            self._is_current = False

    def see_validation(self, model: Model) -> None:
        if self._differs_from_training(model):
            self._swapped_in = agreed_snapshot(model)[0]
            self._is_current = True

    def evaluated(self, model: Model) -> Weights | None:
        """The weights that a test would run now, or `None` if they are the model's own. Raises if they are unknown."""
        if self._swapped_in is None or self._differs_from_training(model):  # as when the average is put in for good
            return None
        who = " or ".join(self.suspects)
        if overrides(model.subject, "on_validation_model_eval"):
            raise ValueError(
                f"The weights differ in validation, and the cause could be {who} or on_validation_model_eval. "
                "Put those that you deploy into the model in on_train_end."
            )
        if not self._is_current:
            raise ValueError(
                f"{who} swaps other weights in for evaluation, and no validation has shown them since the last step. "
                "Let the fit end with a validation, or put them into the model in on_train_end."
            )
        return self._swapped_in

    def _differs_from_training(self, model: Model) -> bool:
        now = dict(model.subject.named_parameters())
        watched = ((then, _glimpse(now[name])) for name, then in self._training.items() if name in now)
        return model.ranks.any(any(not torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in watched))


def _glimpse(parameter: Tensor) -> Tensor:
    """A few values of this rank's part."""
    own = parameter.to_local() if is_a(parameter, "DTensor") else parameter  # type: ignore[attr-defined]
    return own.detach().flatten()[:: 1 + own.numel() // VALUES]
