"""Finds a table's header and its first row of data, below any titles and above a row of units."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import CupressoError
from .names import IDS, LABELS, is_metadata, key_of, may_be_time
from .numbers import is_number, is_numeral, is_word

log = logging.getLogger(__name__)

COMPARED_ROWS, MAX_TITLES = 50, 1000
_STAMP = re.compile(r"\d+[-:/.]\d")


class Row(NamedTuple):
    line: int
    cells: list[str]  # with no empty ones at the end


def find_header(rows: Sequence[Row], name: str, markers: Collection[str]) -> tuple[Row | None, int]:
    """Return the header, if there is one, and the place of the first data row."""
    start, named = 0, None
    for start, row in enumerate(rows[:MAX_TITLES]):
        following = [cells for _, cells in rows[start + 1 : start + COMPARED_ROWS]]
        if named is None and _has_known_name(row.cells, following, markers):
            named = row
        elif (named and any(map(_is_value, row.cells))) or (
            any(map(is_numeral, row.cells)) and _is_data(row.cells, following)
        ):
            break
    else:
        raise CupressoError(f"{name}: there are no rows of numbers at its start.")
    if not start:
        return None, start
    header = named or rows[start - 1]
    if not named and (2 * len(header.cells) <= len(rows[start].cells) or len(header.cells) == 1):
        return None, start  # There is only a title.
    if all(map(is_number, header.cells)):
        log.warning("%s:%d: this row counts from 0, and is read as a header.", name, header.line)
    return header, start


def _has_known_name(
    cells: list[str], following: Sequence[list[str]], markers: Collection[str]
) -> bool:
    """Return whether the row is a header, and not a narrow title or a row with a class "y"."""
    width = len(following[-1]) if following else 0
    if 2 * len(cells) <= width:
        return False
    # "Date" and "Subject" also occur in titles, but then beside their values.
    is_all_names = len(cells) >= width and not any(map(_is_value, cells))
    known = {*LABELS, *IDS, *markers}
    for place, cell in enumerate(cells):
        is_known = key_of(cell) in known or (
            is_all_names and (is_metadata(cell) or may_be_time(cell))
        )
        if is_known and all(row[place : place + 1] != [cell] or row == cells for row in following):
            return True
    return False


def _is_value(cell: str) -> bool:
    return is_numeral(cell) or _STAMP.match(cell) is not None


def _is_data(cells: list[str], following: Sequence[list[str]]) -> bool:
    if not following:
        return True
    numbers = [float(cell.replace(",", ".")) for cell in cells if is_number(cell)]
    gaps = np.diff(numbers)
    words = sum(map(is_word, cells))
    if words and words > sorted(sum(map(is_word, row)) for row in following)[len(following) // 2]:
        # A header may name its columns by time or wavelength. A row with a typo is not one.
        is_axis = bool((gaps > 0).all() or (gaps < 0).all())
        return not is_axis and words < len(numbers)
    counts_columns = len(numbers) > 3 and numbers[0] == 0 and bool((gaps == 1).all())
    return not counts_columns and not len(cells) == 1 < len(following[-1])
