"""Delimited text as people save it: any separator, decimal commas, titles and blank rows."""

import csv
import io
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from .series_file import MISSING, is_number

log = logging.getLogger(__name__)

_QUOTED = re.compile(r'"[^"]*"')
_SAMPLED_ROWS, _MAX_TITLES = 50, 1000
_TOTALS = ("total", "totals", "sum", "grand total")


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]  # with no empty ones at the end

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]  # empty if there is none
    rows: list[Row]

    @property
    def width(self) -> int:
        return max(len(row.cells) for row in self.rows)

    def numbers(self, row: Row, cells: Sequence[str]) -> NDArray[np.float64]:
        """Parse the cells as numbers, with NaN for a missing one."""
        for cell in cells:
            if not is_number(cell) and cell.lower() not in MISSING:
                raise self.error(row, f'"{cell[:40]}" is not a finite number.')
        return np.array(
            [np.nan if c.lower() in MISSING else float(c.replace(",", ".")) for c in cells]
        )

    def error(self, row: Row, message: str) -> CupressoError:
        return CupressoError(f"{self.name}:{row.line}: {message}")


def parse(text: str, name: str, names: Sequence[str]) -> Table:
    """Parse a table. A row that holds one of `names` is the header, even if it has numbers."""
    rows, start, named = _rows(text, name), 0, None
    for start, row in enumerate(rows[:_MAX_TITLES]):
        following = rows[start + 1 : start + _SAMPLED_ROWS]
        if named is None and _has_name(row, following, names):
            named = row
        elif any(map(is_number, row.cells)) and (named or _is_data(row, following)):
            break
    else:
        raise CupressoError(f"{name}: there are no rows of numbers at its start.")
    header = (named or rows[start - 1]).cells if start else []
    if not named and (2 * len(header) <= len(rows[start].cells) or len(header) == 1):
        header = []  # only a title
    elif all(map(is_number, header)):
        line = rows[start - 1].line
        log.warning("%s:%d: this row counts from 0, and is read as a header.", name, line)
    table = Table(name, header, [row for row in rows[start:] if row.cells != header])
    if rows[-1][0].lower() in _TOTALS and all(row[0] != rows[-1][0] for row in rows[:-1]):
        raise table.error(rows[-1], "this looks like a row of totals. Remove it.")
    _check_decimal_marks(table)
    return table


def _rows(text: str, name: str) -> list[Row]:
    stream = io.StringIO(text, newline=None)
    lines = ["\n" if line.startswith("# ") else line for line in stream]
    separator = _separator([line for line in lines if line.strip()][-_SAMPLED_ROWS:])
    if separator == " ":
        lines = [line.strip() + "\n" for line in lines]
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(reader.line_num, cells))
    except csv.Error as error:
        raise CupressoError(f"{name}:{reader.line_num}: {error}. Is a quote left open?") from error
    return rows


def _separator(lines: Sequence[str]) -> str:
    """Detect the separator. If another one is present, commas are decimal marks."""
    bare = [_QUOTED.sub("x", line).strip() for line in lines]
    return next((x for x in "\t;|," if 2 * sum(x in line for line in bare) > len(bare)), " ")


def _has_name(row: Row, following: Sequence[Row], names: Sequence[str]) -> bool:
    """Return whether `row` is a header, and not a narrow title or a row with a class "y"."""
    is_wide = not following or 2 * len(row.cells) > len(following[-1].cells)
    return is_wide and any(
        cell.lower() in names
        and all(other[n] != cell or other.cells == row.cells for other in following)
        for n, cell in enumerate(row.cells)
    )


def _is_data(row: Row, following: Sequence[Row]) -> bool:
    if not following:
        return True
    numbers = [float(cell.replace(",", ".")) for cell in row.cells if is_number(cell)]
    gaps = np.diff(numbers)
    usual = sorted(map(_words, following))[len(following) // 2]
    if _words(row) > usual:
        # A header may name its columns by time or wavelength. A row with a typo is not one.
        is_axis = bool((gaps > 0).all() or (gaps < 0).all())
        return not is_axis and _words(row) < len(numbers)
    counts_columns = len(numbers) > 3 and numbers[0] == 0 and bool((gaps == 1).all())
    return not counts_columns and not len(row.cells) == 1 < len(following[-1].cells)


def _words(row: Row) -> int:
    return sum(not is_number(cell) and cell.lower() not in MISSING for cell in row.cells)


def _check_decimal_marks(table: Table) -> None:
    """Refuse a file with both decimal marks, since one of them may separate thousands."""
    found: dict[str, tuple[Row, str]] = {}
    for row in table.rows:
        for mark in {".", ","}.intersection("".join(row.cells)).difference(found):
            if cell := next((cell for cell in row.cells if mark in cell and is_number(cell)), ""):
                found[mark] = row, cell
    if len(found) == 2:
        raise table.error(
            found[","][0],
            f'"{found[","][1]}" has a comma, but "{found["."][1]}" on line {found["."][0].line} a '
            "point. Use one decimal mark, and none between thousands.",
        )
