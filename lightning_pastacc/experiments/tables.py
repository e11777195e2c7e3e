"""The one CSV reader. A file as a spreadsheet saves it gives the clean file's table, or an error with the cause."""

import csv
import io
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

NUMBER = r"[+-]?(?:[0-9]+{mark}?[0-9]*|{mark}[0-9]+)(?:[eE][+-]?[0-9]+)?"
EITHER_NUMBER = NUMBER.format(mark="[.,]")
THOUSANDS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"


@dataclass(frozen=True)
class Table:
    """`cells` holds stripped text, indexed by line number so that errors can point into the file."""

    path: Path
    cells: pd.DataFrame
    decimal: str

    def find(self, wanted: str) -> str | None:
        """The column of that name. Case, spaces and underscores matter only where they tell two names apart."""
        alike = [name for name in self.cells if _plain(name) == _plain(wanted)]
        return alike[0] if len(alike) == 1 else wanted if wanted in alike else None

    def column(self, wanted: str | int) -> str:
        if (name := self.find(str(wanted))) is None:
            raise ValueError(f"{self.path} has no column {str(wanted)!r}. Its columns are {list(self.cells)}.")
        return name

    def text(self, column: str) -> pd.Series:
        self.refuse(column, self.cells[column] == "", "is empty. Fill it in, or delete the row.")
        return self.cells[column]

    def is_number(self, column: str) -> pd.Series:
        return self.cells[column].str.fullmatch(NUMBER.format(mark=f"[{self.decimal}]"))

    def numbers(self, column: str, hint: str = "") -> pd.Series:
        text = self.text(column)
        advice = f"Write it like 1234{self.decimal}5, with no unit or thousands separator. {hint}"
        self.refuse(column, ~self.is_number(column), f"is not a number. {advice}")
        values = text.str.replace(",", ".").map(float)
        self.refuse(column, np.isinf(values), "is too large for a float. Correct it, or delete the row.")
        return values

    def refuse(self, column: str, wrong: pd.Series, problem: str) -> None:
        """Raise for the first cell of `column` that is `wrong`."""
        if wrong.any():
            line = wrong.idxmax()
            cell = self.cells.at[line, column]
            raise ValueError(f"{self.path}, line {line}, column {column!r}: {cell!r} {problem}".strip())


def read_table(path: str | Path, header: bool | None = None, decimal: str | None = None) -> Table:
    """Read UTF-8 text split by tabs, semicolons or commas, leaving out titles and blank rows and columns.

    Without a header the columns are named "1", "2", ... `header` and `decimal` are taken from the cells when
    they are `None`; where the cells allow both readings, the error asks for them.
    """
    path = Path(path)
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    delimiter = max("\t;,", key=lambda candidate: _commonest_width(_split(path, text, candidate))[1])
    cells = _rectangle(path, _split(path, text, delimiter, strict=True))
    if _has_header(path, cells) if header is None else header:
        cells = _named(path, cells)
    else:
        cells.columns = [str(position + 1) for position in cells]
    return Table(path, cells, decimal or _decimal_mark(path, cells, delimiter))


def _plain(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").split())


def _split(path: Path, text: str, delimiter: str, strict: bool = False) -> dict[int, list[str]]:
    """Line number → cells, for each row that is not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}. Check the quotes up to that line.") from error
    return {line: row for line, row in rows if any(row)}


def _commonest_width(rows: dict[int, list[str]]) -> tuple[int, int]:
    """(cells in a row, rows that have so many), among rows that are split at all."""
    widths = Counter(len(row) for row in rows.values() if len(row) > 1)
    return widths.most_common(1)[0] if widths else (0, 0)


def _rectangle(path: Path, rows: dict[int, list[str]]) -> pd.DataFrame:
    """The rows below the titles, which are the leading rows with a single filled cell."""
    start = next((line for line, row in rows.items() if sum(map(bool, row)) > 1), None)
    if start is None:
        raise ValueError(f"{path} holds no table. It needs two or more columns, split by commas, semicolons or tabs.")
    rows = {line: row for line, row in rows.items() if line >= start}
    width = _commonest_width(rows)[0]
    for line, row in rows.items():
        if len(row) != width:
            raise ValueError(
                f"{path}, line {line} has {len(row)} cells where most rows have {width}. "
                "Complete the row, put quotes around a cell that holds the separator, or delete the line."
            )
    cells = pd.DataFrame(list(rows.values()), index=list(rows))
    return cells.loc[:, (cells != "").any()]


def _has_header(path: Path, cells: pd.DataFrame) -> bool:
    """Names are text that their column does not repeat; data are numbers or repeated text."""
    first = cells.iloc[0]
    like_data = (first.str.fullmatch(EITHER_NUMBER) | (cells.iloc[1:] == first).any())[first != ""]
    if not like_data.any():
        return True
    if like_data.all() and list(first) != [str(position) for position in range(len(first))]:
        return False
    raise ValueError(
        f"{path}, line {first.name} could be column names or data: {list(first)[:8]}. "
        "Set the option header to true or false."
    )


def _named(path: Path, cells: pd.DataFrame) -> pd.DataFrame:
    names = cells.iloc[0]
    where = f"{path}, line {names.name}"
    if (names == "").any():
        position = (names == "").idxmax() + 1
        raise ValueError(f"{where}: column {position} has no name. Name it, or delete the line if it is a title.")
    if names.duplicated().any():
        raise ValueError(f"{where}: two columns are named {names[names.duplicated()].iloc[0]!r}. Rename one.")
    if len(cells) == 1:
        raise ValueError(f"{path} has column names but no rows. Add the data below them.")
    return cells.iloc[1:].set_axis(list(names), axis="columns")


def _decimal_mark(path: Path, cells: pd.DataFrame, delimiter: str) -> str:
    """The mark in most of the numbers that cannot be thousands, as 1,234 and 1.234 can."""
    values = pd.Series(pd.unique(cells.to_numpy().ravel()))
    marked = values[values.str.contains("[.,]") & values.str.fullmatch(EITHER_NUMBER)]
    clear = marked[~marked.str.fullmatch(THOUSANDS)]
    if len(clear):
        return "," if clear.str.contains(",").mean() > 0.5 else "."
    if len(marked) and (delimiter != "," or marked.str.contains(",").any()):
        raise ValueError(
            f"{path}: the mark in {marked.iloc[0]!r} could start decimals or thousands. "
            "Remove thousands separators, or set the option decimal to '.' or ','."
        )
    return "."
