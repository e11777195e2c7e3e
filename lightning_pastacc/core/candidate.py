"""A model that is being measured. It keeps what it has given, so that no sample runs twice under it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.evaluation.features import Features
from lightning_pastacc.core.evaluation.outputs import OutputKind
from lightning_pastacc.core.methods.gradients import Gradients
from lightning_pastacc.core.models.weights import Weights
from lightning_pastacc.core.sampling.carried import Carried
from lightning_pastacc.core.sampling.totals import Totals


@dataclass(eq=False)
class Candidate:
    """What has been found of a model so far."""

    weights: Weights
    kind: OutputKind | None = None
    evaluation: Evaluation | None = None  # every result that it has given
    features: list[Features] = field(default_factory=list)
    gradients: Gradients | None = None
    signature: str | None = None
    accuracy: Totals | None = None  # as it was estimated, to a tolerance
    carry: Callable[[], Carried] | None = None  # works out its other results, if its probe saw enough for that

    @property
    def evaluated(self) -> bool:
        return self.evaluation is not None and self.evaluation.full

    def forget(self) -> None:
        """Drop all that it has given."""
        self.evaluation = None
        self.features = []
        self.gradients = None
        self.accuracy = None
        self.carry = None
