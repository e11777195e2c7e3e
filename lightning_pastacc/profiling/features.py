"""What a forecast may know about a run after some epochs. No function here reads a later epoch."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from lightning_pastacc.profiling.records import Record

TINY = 1e-12


def epoch_at(percent: float, epochs: int) -> int:
    return max(1, math.floor(percent * epochs / 100))


def combined(records: Sequence[Record], epoch: int) -> np.ndarray:
    return np.hstack([curve(records, epoch), movement(records, epoch), hyperparameters(records)])


def last_accuracy(records: Sequence[Record], epoch: int) -> np.ndarray:
    return np.array([_curves(record, epoch)[-1, 0] for record in records])


def weights(records: Sequence[Record], epoch: int) -> np.ndarray:
    """The paper's features: every layer's statistics, with the huge values of unstable runs compressed."""
    if any(record.layers != records[0].layers for record in records):
        return np.zeros((len(records), 1))  # different architectures share no column
    return np.arcsinh([record.statistics[: epoch + 1][-1].ravel() for record in records])


def movement(records: Sequence[Record], epoch: int) -> np.ndarray:
    """How far the statistics have moved since the start, and lately, in the first, last and average layer.

    The count does not grow with the layers, so that deep networks do not drown the curve in features.
    """
    rows = []
    for record in records:
        seen = record.statistics[: epoch + 1]
        moves = [_move(seen[earlier], seen[-1]) for earlier in (0, (len(seen) - 1) // 2)]
        summary = np.ravel([[move[0], move[-1], pd.DataFrame(move).mean()] for move in moves])
        rows.append([*summary, *np.arcsinh(100 * (seen[-1] - seen[0])[[0, -1]]).ravel()])
    return np.array(rows)


def curve(records: Sequence[Record], epoch: int) -> np.ndarray:
    """Accuracy and losses now and halfway, their trend, and the best accuracy so far. Accuracy now comes first."""
    rows = []
    for record in records:
        seen = _curves(record, epoch)
        scaled = np.column_stack([as_logit(seen[:, 0]), np.log(np.clip(seen[:, 1:], TINY, 1 / TINY))])
        now, halfway = scaled[-1], scaled[len(seen) // 2]
        recent = scaled[len(seen) * 3 // 4 :, 0].mean()
        trend = now - halfway
        rows.append(
            [*now, *halfway, *trend, *np.arcsinh(1000 * trend), now[1] - now[2], np.fmax.reduce(scaled[:, 0]), recent]
        )
    return np.array(rows)


def hyperparameters(records: Sequence[Record]) -> np.ndarray:
    """The settings that vary: numbers as they are, or their logarithm if all are positive, and the rest one-hot."""
    columns = [np.zeros((len(records), 1))]
    for _, values in varying_settings(records).drop(columns="seed", errors="ignore").items():
        if pd.api.types.is_numeric_dtype(values):
            numbers = values.to_numpy(float)[:, None]
            columns.append(np.log(numbers) if (numbers > 0).all() else numbers)
        else:
            columns.append(pd.get_dummies(values.map(str)).to_numpy(float))
    return np.hstack(columns)


def varying_settings(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each run, and a column for each dotted key whose value differs between runs."""
    settings = pd.json_normalize([record.config for record in records])
    return settings.loc[:, settings.map(str).nunique() > 1]


def identity(config: dict[str, Any]) -> str:
    """Equal for runs that differ in nothing but their seed."""
    return json.dumps({key: value for key, value in config.items() if key != "seed"}, sort_keys=True)


def as_logit(accuracy: np.ndarray) -> np.ndarray:
    """Stretches the accuracies near 0 and 1, where runs crowd, and stays finite at both."""
    return logit(0.01 + 0.98 * accuracy)


def from_logit(score: np.ndarray) -> np.ndarray:
    return np.clip((expit(score) - 0.01) / 0.98, 0, 1)


def _curves(record: Record, epoch: int) -> np.ndarray:
    """An epoch without validation takes the one before it."""
    return pd.DataFrame(record.curves[: epoch + 1]).ffill().to_numpy()


def _move(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Layers × 4: the log distance that weights and biases moved, and the growth of their variance."""
    location = np.delete(after - before, 1, axis=-1)
    distance = np.log(np.abs(location).mean(axis=-1) + TINY)
    growth = np.log(after[..., 1] + TINY) - np.log(before[..., 1] + TINY)
    return np.hstack([distance, np.arcsinh(1000 * growth)])
