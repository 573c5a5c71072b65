"""The .ts format of the UEA and UCR archives: a header of @ lines, then a series on each line."""

import codecs
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from .labels import MISSING_LABELS, labels_of
from .numbers import MISSING, NumberFormat, is_number
from .series_file import SeriesFile

_DATA = re.compile(rb"(?:^|[\r\n])[ \t]*@data[ \t]*(?:[\r\n]|$)", re.I)
_STAMPED = re.compile(r"\([^(),]*,([^(),]*)\)")


def is_ts(head: bytes) -> bool:
    return b"@" in head and _DATA.search(head.removeprefix(codecs.BOM_UTF8)) is not None


def parse_ts(text: str, name: str, given_task: str | None = None) -> SeriesFile:
    lines = ((n, line.strip()) for n, line in enumerate(re.split(r"\r\n|\r|\n", text), 1))
    lines = ((n, line) for n, line in lines if line and not line.startswith("#"))
    header: dict[str, list[str]] = {}
    for _, line in lines:
        key, *words = line.split()
        header[key.lower()] = words
        if key.lower() == "@data":
            break
    else:
        raise CupressoError(f"{name}: a .ts file needs the line @data before its series.")
    if "@attribute" in header:
        raise CupressoError(f"{name}: this is ARFF. Give the .ts, .tsv or CSV form of the data.")

    def is_set(key: str) -> bool:
        return [word.lower() for word in header.get(key, [])[:1]] == ["true"]

    task = ""
    if is_set("@classlabel"):
        task = "classification"
    elif is_set("@targetlabel"):
        task = "regression"
    series, labels = list[NDArray[Any]](), []
    for number, line in lines:
        parts = (_STAMPED.sub(r"\1", line) if is_set("@timestamps") else line).split(":")
        if task:
            labels.append(parts.pop().strip())
        series.append(_series(parts, f"{name}:{number}"))
        if series[-1].shape[1] != series[0].shape[1]:
            counts = f"{series[-1].shape[1]} channel(s), but the first has {series[0].shape[1]}"
            raise CupressoError(
                f"{name}:{number}: this series has {counts}. Is the line cut short?"
            )
        if task and (labels[-1].lower() in MISSING_LABELS or "," in labels[-1]):
            raise CupressoError(f"{name}:{number}: the label is missing, or NaN.")
        if task == "regression" and not is_number(labels[-1]):
            raise CupressoError(f'{name}:{number}: the target "{labels[-1][:40]}" is not a number.')
    if not series:
        raise CupressoError(f"{name}: there are no series after @data.")
    if not task:
        return SeriesFile(series, None)
    declared = header.get("@classlabel", [])[1:]
    if len({label.casefold() for label in declared}) < len(set(declared)):
        return SeriesFile(series, np.array(labels), task)  # Their case tells them apart.
    return SeriesFile(series, labels_of(labels, name, given_task or task, NumberFormat()), task)


def _series(channels: list[str], place: str) -> NDArray[Any]:
    rows = [channel.split(",") for channel in channels]
    if len({len(row) for row in rows}) != 1:
        fact = "the channels differ in length" if rows else "expected values, a colon and a label"
        raise CupressoError(f"{place}: {fact}.")
    try:
        values = np.array(rows, np.float64)
        if np.isfinite(values).all():
            return values.T
    except ValueError:
        pass
    cells = (cell.strip() for row in rows for cell in row)
    cell = next((cell for cell in cells if not is_number(cell)), "inf")
    if cell.lower() in MISSING:
        raise CupressoError(f"{place}: a value is missing (NaN). Fill the gap or drop the series.")
    raise CupressoError(f'{place}: "{cell[:40]}" is not a finite number.')
