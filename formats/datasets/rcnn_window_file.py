"""R-CNN's window file: images, each with boxes that have a class and an overlap."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ...files import StrPath
from .lists import read_text

_HEADER = re.compile(r"#\s*\d+\s+(\S.*?)\s+(\d{1,9})\s+\d+\s+\d+\s+(\d{1,9})(?!\S)")
_LAYOUT = '"# index", a path, channels, height, width and the number of windows'


@dataclass(frozen=True)
class Windows:
    """`names` and `lines` have an entry for each image, and the arrays one for each window."""

    names: list[str]
    lines: list[int]
    images: NDArray[np.intp]
    labels: NDArray[np.float32]
    overlaps: NDArray[np.float32]
    boxes: NDArray[np.float32]  # left, top, right, bottom; all inside the box


def read_windows(path: StrPath) -> Windows:
    text = read_text(path, "a window file")
    names, lines, tables = [], [], []
    start = len(text) - len(text.lstrip())
    line = 1 + text.count("\n", 0, start)
    while start < len(text):
        header = _HEADER.match(text, start)
        if not header:
            raise CupressoError(f"{path}:{line}: expected {_LAYOUT}.")
        if int(header[2]) != 3:
            raise CupressoError(
                f"{path}:{line}: windows are read in colour, so give 3 channels, not {header[2]}."
            )
        end = text.find("#", header.end())
        end = len(text) if end < 0 else end
        names.append(header[1])
        lines.append(line)
        tables.append(_table(text[header.end() : end], int(header[3]), f"{path}:{line}"))
        line += text.count("\n", start, end)
        start = end
    images = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    rows = np.concatenate(tables)
    return Windows(names, lines, images, rows[:, 0], rows[:, 1], rows[:, 2:])


def _table(text: str, count: int, place: str) -> NDArray[np.float32]:
    expected = f'{place}: expected {count} windows as "class overlap x1 y1 x2 y2"'
    try:
        with np.errstate(over="ignore"):
            numbers = np.array(text.split(), np.float32)
    except ValueError as error:
        raise CupressoError(f"{expected}, but {error}.") from error
    if len(numbers) != 6 * count:
        raise CupressoError(f"{expected}, which are {6 * count} numbers, not {len(numbers)}.")
    table = numbers.reshape(count, 6)
    whole = np.delete(table, 1, axis=1)
    if (whole != np.trunc(whole)).any() or (abs(whole) > 1 << 24).any():
        raise CupressoError(f"{expected}, but a class or a corner is not a whole number.")
    if (table[:, 4:] < table[:, 2:4]).any():
        raise CupressoError(f"{expected}, but a window ends before it starts.")
    return table
