"""Choose among candidates for a share of their epochs: all train briefly, and the best fifth train for longer."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import pandas as pd

from lightning_pastacc.profiling.features import combined, last_accuracy
from lightning_pastacc.profiling.forecasts import configurations, final_accuracies, folds, horizon, predict
from lightning_pastacc.profiling.records import Record

type Round = tuple[int, int]  # (candidates, the epochs that each trains)
type Judge = Callable[[np.ndarray, int], np.ndarray]  # (candidates' numbers, epochs) → scores, the higher the better


def plan(candidates: int, epochs: int, budget: float) -> list[Round]:
    """Rounds that cost at most `budget` of all the candidates' epochs, though the second starts from scratch."""
    each = math.floor(round(budget * epochs, 9))
    if not 1 <= each <= epochs:
        raise ValueError(f"budget={budget} of {epochs} epochs is {each} epochs. Set it between {1 / epochs:.3g} and 1.")
    first, finalists = max(1, each // 2), max(2, math.ceil(candidates / 5))
    second = min(epochs, (each - first) * candidates // finalists)
    return [(candidates, first), (finalists, second)] if second > each else [(candidates, each)]


def cost(rounds: Sequence[Round]) -> int:
    return sum(candidates * epochs for candidates, epochs in rounds)


def play(rounds: Sequence[Round], judge: Judge) -> np.ndarray:
    """The candidates' numbers, best first. Those of a later round come before all who dropped out."""
    order = np.arange(rounds[0][0])
    for count, epochs in rounds:
        order[:count] = order[np.argsort(-judge(order[:count].copy(), epochs), kind="stable")]
    return order


def replay(sweep: Sequence[Record], budget: float, repeats: int = 5) -> pd.DataFrame:
    """How good the pick is, when a quarter of a finished sweep plays the candidates and the rest the sweep.

    The regret is the best candidate's final accuracy less the pick's, in points.
    """
    final, epochs = final_accuracies(sweep), horizon(sweep)
    inputs_at = cache(partial(combined, sweep))

    def by_forecast(held: np.ndarray, chosen: np.ndarray, epoch: int) -> np.ndarray:
        return predict(inputs_at(epoch)[~held], final[~held], inputs_at(epoch)[held][chosen], epoch / epochs)[0]

    def by_validation(held: np.ndarray, chosen: np.ndarray, epoch: int) -> np.ndarray:
        return last_accuracy([sweep[run] for run in np.flatnonzero(held)[chosen]], epoch)

    rows = []
    for held in (held for seed in range(repeats) for held in folds(configurations(sweep), 4, seed)):
        runs = np.flatnonzero(held)
        rounds = plan(len(runs), epochs, budget)
        rules = {
            "forecast": (rounds, by_forecast),
            "last validation accuracy": (rounds, by_validation),
            "last validation accuracy, one round": ([(len(runs), cost(rounds) // len(runs))], by_validation),
            "training all to the end": ([(len(runs), epochs)], by_validation),
        }
        for name, (schedule, judge) in rules.items():
            regret = 100 * (final[runs].max() - final[runs[play(schedule, partial(judge, held))[0]]])
            rows.append((name, cost(schedule) / (len(runs) * epochs), regret, regret <= 0.5 + 1e-4))
    table = pd.DataFrame(rows, columns=["pick by", "share_of_epochs", "mean_regret", "within_half_a_point"])
    return table.groupby("pick by", sort=False).mean()
