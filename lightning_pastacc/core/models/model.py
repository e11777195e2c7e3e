"""What the engine asks of a model. Any callable can predict; a module can also be restored and differentiated."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pastacc.core.data.randomness import isolated_generators
from lightning_pastacc.core.models.placement import Placement, epsilon_of
from lightning_pastacc.core.models.ranks import Ranks
from lightning_pastacc.core.models.weights import Weights


class Model:
    """Something that predicts, and shows no weights. `ModuleModel` adds what an `nn.Module` allows.

    `subject` is what `predict` gets. `progress=None` shows bars on a terminal only.
    """

    mixes_datasets = True  # whether one batch may hold samples of several data sets

    def __init__(self, subject: Any, ranks: Ranks | None = None, progress: bool | None = None) -> None:
        self.subject = subject
        self.ranks = ranks or Ranks()
        self.progress = self.ranks.leader and progress
        self.device = torch.device("cpu")
        self.backward_batch: int | None = None  # the most samples that a backward pass may take

    # Predicting

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the forward pass computes in."""
        with self.precision():
            if torch.is_autocast_enabled(self.device.type):
                return torch.get_autocast_dtype(self.device.type)
        return next((p.dtype for p in self.parameters.values() if p.is_floating_point()), torch.float32)

    @property
    def epsilon(self) -> float:
        return epsilon_of(self.dtype, self.device)

    @property
    def may_quantise(self) -> bool:
        """Whether it has int8 layers, or may have. Those round a sample by the range of its whole batch."""
        return True

    def precision(self) -> AbstractContextManager:
        return nullcontext()

    def placed(self, last_fit: Placement | None) -> AbstractContextManager:
        """A context in which the model runs where and as it did in its last fit, if it can."""
        return nullcontext()

    def transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch

    def run[T](self, predict: Callable[[Any, Any], T], batch: Any, dataloader_idx: int = 0) -> T:
        batch = self.transfer(batch, dataloader_idx)
        with self.precision():
            return predict(self.subject, batch)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The context that every pass runs in. It leaves no trace, whatever weights were loaded inside."""
        devices = {self.device, *(parameter.device for parameter in self.parameters.values())}
        with isolated_generators(devices), torch.inference_mode(False), torch.no_grad():
            yield

    def signature(self) -> str | None:
        """A digest of the settings that can be seen from outside, or `None` if there are none to see.

        A change shows that the model may behave otherwise. No verdict rests on its staying the same.
        """
        return None

    # Restoring

    def snapshot(self) -> Weights:
        return Weights({})

    def fits(self, weights: Weights) -> bool:
        """Whether `load` can take these weights."""
        return not weights.shapes

    def load(self, weights: Weights) -> None:
        """Give the model these weights."""

    # Differentiating

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {}

    @property
    def norms(self) -> dict[str, Any]:
        """The layers with running statistics, by the prefix of their tensors' names."""
        return {}

    @property
    def linear_layers(self) -> dict[str, nn.Linear]:
        """By the prefix of their tensors' names, in the order in which they were added."""
        return {}

    def trainable(self) -> list[str]:
        """The parameters that GradSum covers. With none, `gradient` and `slope` are never called."""
        return []

    def gradient(self, objective: Callable[[], Tensor], names: Sequence[str]) -> dict[str, Tensor | None]:
        """This rank's share of the gradient of a scalar."""
        raise NotImplementedError

    def slope(self, objective: Callable[[], Tensor], direction: Mapping[str, Tensor]) -> Tensor:
        """The derivative of each output along `direction`. Raises NotImplementedError if a layer has none."""
        raise NotImplementedError
