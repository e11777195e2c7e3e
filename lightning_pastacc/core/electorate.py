"""Which samples have a vote in a comparison."""

from collections.abc import Collection
from dataclasses import dataclass

from lightning_pastacc.core.evaluation.evaluation import Evaluation
from lightning_pastacc.core.sampling.guide import Guide


@dataclass(frozen=True)
class Electorate:
    """The samples that have a vote.

    A new data set with a class that the model lacks has none: a gain there would hide a loss on the old classes. In a
    data set that has had a vote before, only the samples of such a class are left out.
    """

    joined: Collection[str]  # the data sets that have had a vote before
    classes: int | None = None  # of the adopted model, which sets the rule for others too
    only: Collection[str] | None = None  # the data sets that the past held at the update

    def names(self, evaluation: Evaluation) -> list[str]:
        classes = self._classes(evaluation)
        scorable = (name for name, label in evaluation.highest_labels.items() if label < classes or name in self.joined)
        return [name for name in scorable if self.only is None or name in self.only]

    def guide(self, evaluation: Evaluation) -> Guide:
        return Guide.of(evaluation, self.names(evaluation), self._classes(evaluation))

    def _classes(self, evaluation: Evaluation) -> int:
        return min(evaluation.kind.classes, self.classes or evaluation.kind.classes)
