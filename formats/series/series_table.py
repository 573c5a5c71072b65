"""Time series in a table: a series in each row or, with a column of ids, a step in each row."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from . import table as tables
from .series_file import MISSING, SeriesFile, is_number, labels_of
from .table import Row, Table

log = logging.getLogger(__name__)

# In order of preference, since "y" may as well be an axis of a sensor.
_LABELS = ("label", "labels", "class", "class_label", "target", "category", "activity", "y")
_IDS = ("series_id", "sample_id", "case_id", "id", "series", "sample", "case", "instance")
_TIMES = ("time", "timestamp", "step", "timestep", "time_step", "date", "datetime", "t")
_PLACES = ("first", "last", "none")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class TableHints:
    label_column: str = ""  # a name in the header, or first, last or none
    usual_label_column: str = ""  # if there is no header to say otherwise
    columns: Sequence[str] = ()  # If the header has these names, the values come in this order.
    unlabelled_width: int | None = None  # of a table that may have no labels


def parse_table(text: str, name: str, hints: TableHints) -> SeriesFile:
    wanted = hints.label_column.lower()
    markers = [*_LABELS, *_IDS]
    if wanted and wanted not in _PLACES:
        markers.append(wanted)
    table = tables.parse(text, name, markers)
    names = [cell.lower().replace(" ", "_") for cell in table.header]
    if names and table.width > len(names):
        row = next(row for row in table.rows if len(row.cells) > len(names))
        raise table.error(
            row,
            f"there are {len(row.cells)} cells under a header of {len(names)}. If commas are "
            "decimal marks, separate the cells with semicolons.",
        )
    ids = _find(names, _IDS)
    if ids is not None and len({row[ids] for row in table.rows}) < len(table.rows):
        return _by_steps(table, names, ids, hints)
    # pandas and R save an index with no name.
    skipped = {ids, *(n for n, x in enumerate(names[:1]) if x in ("", "index", "unnamed:_0"))}
    columns = [n for n in range(len(names) or table.width) if n not in skipped]
    label = _named_label(table, names, wanted)
    place = "" if label is not None else wanted or _guess_place(table, columns, hints)
    if place == "first" or (place == "last" and names):
        label = columns[0 if place == "first" else -1]
    columns = _ordered([n for n in columns if n != label], names, hints)
    series, labels, is_padded = [], [], False
    for row in table.rows:
        own = len(row.cells) - 1 if label is None and place == "last" else label
        cells = [row[n] for n in columns if n != own]
        values = table.numbers(row, cells)
        length = len(np.trim_zeros(~np.isnan(values), "b"))
        is_padded |= any(cells[length:])
        series.append(_whole(table, row, values[: length or 1]))
        if own is not None:
            labels.append(_label(table, row, own))
    named = [names[n] for n in columns] if names else []
    if is_padded:
        log.warning("%s: NaN at the end of a row is read as the end of a shorter series.", name)
    return SeriesFile(series, labels_of(labels, name) if labels else None, None, place, named)


def _by_steps(table: Table, names: Sequence[str], ids: int, hints: TableHints) -> SeriesFile:
    wanted = hints.label_column.lower()
    label, time = _named_label(table, names, wanted), _find(names, _TIMES)
    if wanted in ("first", "last"):
        label = 0 if wanted == "first" else len(names) - 1
    elif not wanted and label is not None and names[label] == "y" and "x" in names:
        label = None
    channels = [n for n, name in enumerate(names) if name and n not in (ids, label, time)]
    channels = _ordered(channels, names, hints)
    groups = defaultdict[str, list[Row]](list)
    for row in table.rows:
        groups[row[ids]].append(row)
    series, labels = [], []
    for rows in groups.values():
        rows = rows if time is None else _in_time(table, rows, time)
        steps = [_whole(table, row, table.numbers(row, [row[n] for n in channels])) for row in rows]
        series.append(np.array(steps))
        if label is not None:
            labels.append(_label(table, rows[0], label))
            for row in rows:
                if _label(table, row, label).casefold() != labels[-1].casefold():
                    raise table.error(row, f'the series "{row[ids]}" changes its label.')
    columns = [names[n] for n in channels]
    return SeriesFile(series, labels_of(labels, table.name) if labels else None, columns=columns)


def _ordered(columns: list[int], names: Sequence[str], hints: TableHints) -> list[int]:
    """Order the columns as in training, or by the numbers in which their names end."""
    found = {names[n]: n for n in columns} if names else {}
    if len(found) < len(columns):
        return columns
    if set(found) == set(hints.columns):
        return [found[name] for name in hints.columns]
    numbered = [re.fullmatch(r"(\D+)(\d{1,9})", name) for name in found]
    if all(numbered) and len({match[1] for match in numbered if match}) == 1:
        return [
            n for _, n in sorted((int(match[2]), found[match[0]]) for match in numbered if match)
        ]
    return columns


def _in_time(table: Table, rows: list[Row], column: int) -> list[Row]:
    """Sort rows by numeric times or ISO dates. Other timestamps keep the file's order."""
    stamps = [row[column] for row in rows]
    keys: list[Any] = stamps
    if all(map(is_number, stamps)):
        keys = list(table.numbers(rows[0], stamps))
    elif not all(map(_ISO_DATE.match, stamps)):
        return rows
    return [rows[place] for place in sorted(range(len(rows)), key=keys.__getitem__)]


def _find(names: Sequence[str], choices: Sequence[str]) -> int | None:
    return next((names.index(choice) for choice in choices if choice in names), None)


def _named_label(table: Table, names: Sequence[str], wanted: str) -> int | None:
    if wanted in _PLACES:
        return None
    column = _find(names, [wanted.replace(" ", "_")] if wanted else _LABELS)
    if wanted and column is None:
        raise CupressoError(f'{table.name}: no header names a column "{wanted}".')
    return column


def _guess_place(table: Table, columns: Sequence[int], hints: TableHints) -> str:
    ends = {
        "first": [row[columns[0]] for row in table.rows],
        "last": [row.cells[-1] for row in table.rows],
    }
    words = [end for end, cells in ends.items() if any(map(_is_word, cells))]
    if hints.unlabelled_width == len(columns) and not words:
        return "none"
    if hints.usual_label_column:
        return hints.usual_label_column
    is_tsv = table.name.lower().endswith(".tsv")
    has_room_for_label = hints.unlabelled_width in (None, len(columns) - 1)
    if is_tsv and has_room_for_label and not words and not table.header:
        words = ["first"]
    likely = words or [end for end, cells in ends.items() if _are_classes(cells)]
    if not likely and table.header:  # A name among numbered steps stands out.
        stems = [re.sub(r"[\d.,]+", "", table.header[n]) for n in columns]
        likely = [end for end, n in (("first", 0), ("last", -1)) if stems.count(stems[n]) == 1]
    if len(likely) != 1:
        raise CupressoError(
            f'{table.name}: it is not clear which column holds the labels. Call it "label" in a '
            "header, or give --label_column: first, last, none or its name."
        )
    return likely[0]


def _is_word(cell: str) -> bool:
    return not is_number(cell) and cell.lower() not in MISSING


def _are_classes(cells: Sequence[str]) -> bool:
    found = {float(cell.replace(",", ".")) for cell in cells if is_number(cell)}
    is_repeating = len(found) < len(cells) or len(cells) < 3
    return len(found) >= min(len(cells), 2) and is_repeating and all(x.is_integer() for x in found)


def _label(table: Table, row: Row, column: int) -> str:
    if row[column].lower() in ("", "?", "nan"):
        raise table.error(row, "the label is missing, or NaN.")
    return row[column]


def _whole(table: Table, row: Row, values: NDArray[np.float64]) -> NDArray[np.float64]:
    if np.isnan(values).any() or not values.size:
        raise table.error(row, "a value is missing (NaN). Fill the gap or drop the series.")
    return values
