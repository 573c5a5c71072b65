"""The result of the time series readers, and their parsing of labels."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

MISSING = frozenset(("", "?", "nan", "na", "n/a", "#n/a", "null"))
_NUMBER = re.compile(r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?")


@dataclass(frozen=True)
class SeriesFile:
    series: Any  # an array of (series, steps, channels), or a list of (steps, channels)
    labels: NDArray[Any] | None
    task: str | None = None  # if the file declares it
    label_column: str = ""  # of a table with no header: first, last or none
    columns: Sequence[str] = ()  # the header's names for the steps, or for the channels


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def labels_of(cells: Sequence[str], name: str) -> NDArray[Any]:
    """Return the labels, as numbers if all are. Words that differ only in case are one class."""
    if all(map(is_number, cells)):
        return np.array([float(cell.replace(",", ".")) for cell in cells])
    cells = [unicodedata.normalize("NFC", cell) for cell in cells]
    spellings: dict[str, str] = {}
    for cell, _ in Counter(cells).most_common():
        # In handwriting, "a" and "A" are two classes.
        if (usual := spellings.setdefault(_folded(cell), cell)) != cell:
            log.warning('%s: the label "%s" is read as "%s".', name, cell, usual)
    return np.array([spellings[_folded(cell)] for cell in cells])


def _folded(label: str) -> str:
    return label.casefold() if len(label) > 2 else label
