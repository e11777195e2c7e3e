"""What a comparison of two models found."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_pastacc.core.evaluation.scores import Scores
from lightning_pastacc.core.sampling.chance import beats_chance
from lightning_pastacc.core.sampling.guide import Guide
from lightning_pastacc.core.sampling.totals import Totals


@dataclass(frozen=True, eq=False)
class Outcome:
    totals: Totals
    since_guide: Totals  # the change from results whose accuracy is known; the same, if the earlier model's are
    broken: np.ndarray  # the past's indices of the samples that were seen to break, ascending
    sensible: Callable[[], bool]  # whether one of the two models is known to beat chance
    exact: bool
    to_runner_up: float | None = None

    @classmethod
    def counted(cls, guide: Guide, after: Scores) -> Outcome:
        """From both models' results on every sample of the guide."""
        before = guide.scores
        totals = Totals.exact(guide.slices, before, after)
        broken = np.flatnonzero(before.right & ~after.right)
        same_rival = before.rivals[broken] == after.rivals[broken]
        return cls(
            totals,
            since_guide=totals,
            broken=guide.indices_at(broken),
            sensible=lambda: guide.beats_chance or beats_chance(after, guide.slices.classes),
            exact=True,
            to_runner_up=float(same_rival.mean()) if len(broken) else None,
        )

    @classmethod
    def estimated(cls, measured: Guide, totals: Totals, since_guide: Totals, broken: np.ndarray) -> Outcome:
        def sensible() -> bool:
            """No guess does better than the commonest class."""
            assert since_guide.before is not None
            least_right = since_guide.before[0] + since_guide.bounds(0.001)[0, 0]
            return measured.beats_chance or least_right > measured.class_sizes.max()

        return cls(totals, since_guide, broken, sensible, exact=False)
