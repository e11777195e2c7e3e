"""Choosing each stratum's probability of being drawn, so that the overall interval is as narrow as it can be."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from lightning_pastacc.core.sampling.design import allocate
from lightning_pastacc.core.sampling.totals import TAIL, reach_of

AIM = 0.97  # of a goal, so that a draw seldom falls just short
HIDDEN_SHARES = (1, 0.5, 0.2)  # of the allowance for hidden flips that gives the narrowest interval


@dataclass(frozen=True)
class Goal:
    """A half-width for the overall interval, in samples.

    If the interval is `shared`, it is that of the difference between this estimate and another. Each may then have a
    quarter of (half-width / z)² as its variance, and weights that take up the remaining half.
    """

    half_width: float
    further_variance: float = 0.0  # that the interval must allow for, besides the draw's
    shared: bool = False

    @property
    def is_within_reach(self) -> bool:
        """Whether the further variance leaves enough room for that of a draw."""
        return self.excess(0, np.zeros(2)) < 0.8

    @property
    def heaviest(self) -> float:
        """The most unread samples that a drawn one may stand for."""
        return self.half_width / (2 * ndtri(TAIL) ** 2) if self.shared else np.inf

    def excess(self, variance: float, heaviest: np.ndarray) -> float:
        """The precision that these give, as a multiple of the goal. At most 1 meets it."""
        if self.shared:
            return max(-2 * ndtri(TAIL) * np.sqrt(variance) / self.half_width, heaviest.max() / self.heaviest)
        return float(reach_of(variance + self.further_variance, heaviest, TAIL).mean() / self.half_width)


@dataclass(frozen=True, eq=False)
class Plan:
    """What is known of each stratum before a draw.

    Each side of the interval has two parts: the variance, and an allowance for flips on the most thinly drawn samples.
    The first is least for probabilities ∝ √(variance / passes), and the second for equal ones. Their joint optimum
    is the first rule, with each variance at least what it would be if half of a side's reach were hidden flips, spread
    evenly over the samples that can flip that way.
    """

    unread: np.ndarray
    passes: np.ndarray  # the forward passes that one of its samples takes
    variance: np.ndarray  # of one sample's change
    possible: np.ndarray  # two rows: whether a sample can have broken, and whether it can have been fixed

    def for_budget(self, budget: int, floor: np.ndarray, most_variance: float) -> np.ndarray:
        """The probabilities that spend `budget` forward passes, none below its `floor`.

        Where the narrowest interval would mean more than `most_variance`, less is spent on hidden flips.
        """

        def spending(reach: np.ndarray) -> np.ndarray:
            return allocate(self._priorities(reach), self.unread * self.passes, budget, floor)

        first_guess = np.full(2, 8 * self.unread.sum() / budget)
        reach = reach_of(*self.precision(spending(first_guess)), TAIL)
        for share in HIDDEN_SHARES:
            probabilities = spending(share * reach)
            if self.precision(probabilities)[0] <= most_variance:
                break
        return probabilities

    def for_goal(self, goal: Goal, floor: np.ndarray) -> np.ndarray:
        """The cheapest probabilities that meet a goal, none below its `floor`."""
        if goal.shared:  # it sets the even part by itself
            return self._scaled(self._priorities(np.zeros(2)), goal, floor.clip(1 / (1 + 0.99 * AIM * goal.heaviest)))
        reach = np.full(2, goal.half_width)
        for _ in range(2):
            probabilities = self._scaled(self._priorities(reach), goal, floor)
            reach = reach_of(*self.precision(probabilities), TAIL)
        return probabilities

    def cost(self, probabilities: np.ndarray) -> float:
        return float((probabilities * self.passes * self.unread).sum())

    def precision(self, probabilities: np.ndarray) -> tuple[float, np.ndarray]:
        """(the variance of the overall estimate, the heaviest weight on each side) that they are expected to give."""
        others = (1 / probabilities - 1) * (self.unread > 0)
        return float((others * self.variance * self.unread).sum()), (others * self.possible).max(1)

    def _priorities(self, reach: np.ndarray) -> np.ndarray:
        hidden = (reach + 1) / 2 / (self.possible * self.unread).sum(1).clip(1)
        least = (hidden[:, None] * self.possible).max(0)
        return np.sqrt(np.maximum(self.variance, least) / self.passes)

    def _scaled(self, priorities: np.ndarray, goal: Goal, floor: np.ndarray) -> np.ndarray:
        def probabilities(log_c: float) -> np.ndarray:
            return np.minimum(1.0, np.maximum(floor, np.exp(log_c) * priorities))

        def excess(log_c: float) -> float:
            return goal.excess(*self.precision(probabilities(log_c))) - AIM

        low = -np.log(priorities.max() * (1 + self.unread.sum()))
        high = 1 - np.log(priorities.min())
        return probabilities(low if excess(low) <= 0 else brentq(excess, low, high, xtol=1e-3))
