"""A table with a series in each row."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from .columns import Roles
from .groups import classes_of, named_groups
from .labels import MISSING_LABELS, labels_of
from .names import are_steps, listed, stem_of
from .numbers import NumberFormat, is_number, is_word
from .options import ReadOptions
from .series_file import SeriesFile
from .table import Cells, Table

log = logging.getLogger(__name__)

# With fewer rows than this, a trend or a run of one label may be chance.
_MIN_JUDGED_ROWS = 20
# A table with no header and more columns than this is not taken for channels.
MAX_UNNAMED_CHANNELS = 12
WHICH_LAYOUT = (
    "If it is a continuous recording, give --window, the steps to cut it into. If a column tells "
    "its series apart, give --id_column. If each row is a whole series, give --series_in_rows."
)


def label_place(table: Table, columns: Sequence[int], options: ReadOptions) -> tuple[str, set[int]]:
    """Return where unnamed labels are (first, last or none), and the columns in which rows end."""
    place, training = options.table.label_column.lower(), options.training
    if place in ("first", "none"):
        return place, set()
    firsts, lasts, ends = table.ends(columns[0], columns[-1])
    if place:
        return place, ends
    candidates = {"first": set(firsts), "last": set(lasts)}
    count = sum(column <= max(ends) for column in columns)
    steps = training.steps if training and not options.needs_labels else None
    likely = [end for end, cells in candidates.items() if any(map(is_word, cells))]
    if steps == count and not likely:
        return "none", ends
    if training and training.label_place:
        return training.label_place, ends
    is_ucr = PurePath(table.name).suffix.lower() == ".tsv" and not table.header
    if not likely and is_ucr and steps in (None, count - 1):
        likely = ["first"]
    likely = likely or [end for end, x in candidates.items() if _are_classes(x, len(firsts))]
    if not likely and table.header:  # A name among numbered steps stands out.
        stems = [stem_of(table.header[column]) for column in columns]
        likely = [end for end, n in (("first", 0), ("last", -1)) if stems.count(stems[n]) == 1]
    if len(likely) != 1:
        raise CupressoError(
            f'{table.name}: it is not clear which column holds the labels. Call it "label" in a '
            "header, or give --label_column: first, last, none or its name. "
            "A continuous recording also needs --window."
        )
    return likely[0], ends


def series_in_rows(
    table: Table, cells: Cells, roles: Roles, options: ReadOptions, style: NumberFormat
) -> SeriesFile:
    """`style` is the format of the labels."""
    names = [table.header[column] for column in roles.values] if table.header else []
    labels, rows = None, np.arange(len(cells.lines))
    if roles.label is not None and options.needs_labels:
        texts = cells.texts[roles.label].cells()
        for line, text in zip(cells.lines, texts, strict=True):
            if text.lower() in MISSING_LABELS:
                raise table.error(line, "the label is missing, or NaN.")
        labels = labels_of(texts, table.name, options.task, style)
    if options.training is None and not options.table.series_in_rows and not are_steps(names):
        _refuse_recording(table, cells.values, roles, labels)
    if options.table.missing:
        raise CupressoError(f"{table.name}: --missing is for tables with a step in each row.")
    groups, notes = named_groups(
        table, cells, roles, options, rows, classes_of(labels, len(rows), options.task)
    )
    layout = "A series in each row" + (f", with the steps {listed(names)}" if names else "")
    ids = tuple((table.names[column], cells.texts[column].at(rows)) for column in roles.ids)
    file = SeriesFile(_series(table, cells), labels, columns=names, groups=groups, ids=ids)
    return replace(file, notes=[layout, *notes])


def _series(table: Table, cells: Cells) -> Any:
    """Return the rows, less the missing values at their ends."""
    is_present = ~np.isnan(cells.values)
    lengths = is_present.shape[1] - is_present[:, ::-1].argmax(1)
    is_broken = is_present.sum(1) < lengths
    if is_broken.any():
        message = "a value is missing (NaN). Fill the gap or drop the series."
        raise table.error(cells.lines[is_broken.argmax()], message)
    is_short = lengths < lengths.max()
    if not is_short.any():
        return cells.values[:, : lengths[0], None]
    message = "%s: %d row(s) end early or in NaN, first on line %d, and are read as shorter series."
    log.warning(message, table.name, is_short.sum(), cells.lines[is_short.argmax()])
    return [row[:length, None] for row, length in zip(cells.values, lengths, strict=True)]


def _refuse_recording(
    table: Table, values: NDArray[np.float32], roles: Roles, labels: NDArray[Any] | None
) -> None:
    """Raise an error if the rows look like the steps of a recording with no named time."""
    if len(values) < _MIN_JUDGED_ROWS:
        return
    steps = np.diff(values[:, :3], axis=0)
    # Stamps that count from 1970 repeat once they are rounded to float32.
    is_stamp = (values[:, :3] > 1e9).all(0) & ((steps >= 0).mean(0) > 0.9)
    is_time = is_stamp | ((steps > 0).mean(0) > 0.9)
    is_narrow = bool(table.header) or values.shape[1] <= MAX_UNNAMED_CHANNELS
    if is_time.any():
        name = table.names[roles.values[is_time.argmax()]]
        fact = f'the column "{name}" rises from row to row, as a time does'
    elif is_narrow and labels is not None and _changes_slowly(labels):
        fact = "the labels change slowly from row to row, and the columns are not numbered steps"
    else:
        return
    raise CupressoError(f"{table.name}: {fact}. {WHICH_LAYOUT}")


def _changes_slowly(labels: NDArray[Any]) -> bool:
    if np.mean(labels[1:] != labels[:-1]) < 1 / _MIN_JUDGED_ROWS:
        return True
    return labels.dtype.kind == "f" and bool(np.diff(labels).var() < 0.05 * labels.var())


def _are_classes(cells: set[str], rows: int) -> bool:
    found = {float(cell.replace(",", ".")) for cell in cells if is_number(cell)}
    is_repeating = len(found) < rows or rows < 3
    return len(found) >= min(rows, 2) and is_repeating and all(x.is_integer() for x in found)
