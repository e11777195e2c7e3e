"""A user's CSV, with its rows in time order, as data for the runner."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from sklearn.preprocessing import StandardScaler
from torch.utils.data import TensorDataset

from lightning_pastacc.experiments.data import Data, hold_out
from lightning_pastacc.experiments.tables import Table, read_table

log = logging.getLogger(__name__)

MIN_ROWS = 8
MAX_CATEGORIES = 100
FIGURES = r"[^A-Za-z]*[0-9][^A-Za-z]*"  # amounts, percentages and dates, which are not categories


def csv_stream(
    path: str,
    label: str | int | None = None,
    ignore: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    header: bool | None = None,
    decimal: str | None = None,
) -> Data:
    """Numeric columns are standardised, and text columns and those in `categorical` are one-hot encoded.

    The scale comes from the first two thirds of the training rows, so that the first model knows nothing of
    the updates' data.
    """
    table = read_table(str(path), header, decimal)
    if len(table.cells) < MIN_ROWS:
        raise ValueError(f"{path} has {len(table.cells)} rows. A stream needs at least {MIN_ROWS}.")
    target = table.cells.columns[-1] if label is None else table.column(label)
    left_out = {target, *map(table.column, ignore)}
    features = [name for name in table.cells if name not in left_out]
    if not features:
        raise ValueError(f"{path} has no feature left beside the label {target!r}. Shorten data.ignore.")
    labels, class_names = _labels(table, target)
    named = set(map(table.column, categorical))
    text = [name for name in features if name in named or _is_text(table, name)]
    numeric = [name for name in features if name not in text]

    for name in (target, *text):
        _warn_of_spellings(table, name)

    train_rows = hold_out(TensorDataset(torch.arange(len(labels))))[0].tensors[0].numpy()
    early = train_rows[: 2 * len(train_rows) // 3]
    blocks = [_standardised(table, name, early) for name in numeric]
    blocks += [pd.get_dummies(table.cells[name]).to_numpy(float) for name in text]
    log.info(
        "%s: %d rows, label %r in %s, numbers %s, categories %s", path, len(labels), target, class_names, numeric, text
    )
    rows = TensorDataset(torch.tensor(np.hstack(blocks), dtype=torch.float32), torch.tensor(labels))
    return Data(*hold_out(rows), ordered=True, class_names=class_names)


def _labels(table: Table, column: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Class numbers and names. Numeric labels are compared and sorted by value, so 1 and 1.0 are one class."""
    text = table.text(column)
    values = table.numbers(column) if table.is_number(column).all() else text
    _, first, labels = np.unique(values.to_numpy(), return_index=True, return_inverse=True)
    if not 2 <= len(first) <= len(labels) / 2:
        raise ValueError(
            f"{table.path}: column {column!r} has {len(first)} different values in {len(labels)} rows, "
            "so it does not hold classes. Name the label with data.label=COLUMN."
        )
    return labels, tuple(text.iloc[first])


def _is_text(table: Table, column: str) -> bool:
    cells = table.cells[column]
    if table.is_number(column).any() or cells.str.fullmatch(FIGURES).any() or (cells == "").all():
        return False
    if cells.nunique() > min(MAX_CATEGORIES, len(cells) / 2):
        raise ValueError(
            f"{table.path}: column {column!r} has {cells.nunique()} different texts, such as {cells.iloc[0]!r}. "
            f"If they are numbers, remove their units. {_other_uses(column)}"
        )
    return True


def _warn_of_spellings(table: Table, column: str) -> None:
    """Not an error, since "a" and "A" can be two classes."""
    values = table.cells[column].drop_duplicates()
    alike = values[values.str.normalize("NFKC").str.casefold().str.rstrip(".").duplicated(keep=False)]
    if len(alike):
        log.warning(
            "%s, column %r: %s count as different. If they are not, spell them alike.", table.path, column, list(alike)
        )


def _standardised(table: Table, column: str, early: np.ndarray) -> np.ndarray:
    values = table.numbers(column, hint=_other_uses(column)).to_numpy()[:, None]
    return StandardScaler().fit(values[early]).transform(values)


def _other_uses(column: str) -> str:
    return f"Or list {column!r} in data.ignore=[...] to leave it out, or in data.categorical=[...]."
