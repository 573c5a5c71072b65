"""Files of time series: .ts, tables (UCR's .tsv, CSV) and .npz."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from ...errors import CupressoError
from ...files import StrPath, read_file, read_head
from .series_file import SeriesFile
from .series_table import TableHints, parse_table
from .series_ts import is_ts, parse_ts

MAX_TEXT_BYTES = 1 << 30
MAX_ARRAY_BYTES = 16 << 30
_SERIES_KEYS = ("x", "data", "series", "x_train", "x_test", "arr_0")
_LABEL_KEYS = ("y", "label", "labels", "target", "targets", "y_train", "y_test", "arr_1")


def read_series(path: StrPath, hints: TableHints | None = None) -> SeriesFile:
    """Read a file of series, detecting its format from the content."""
    if read_head(path, 2) == b"PK":
        return _read_npz(path)
    try:
        text = read_file(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CupressoError(
            f"{path}: this is not UTF-8 text. Give a .ts, .tsv or CSV file in UTF-8, or an .npz."
        ) from error
    if is_ts(text) or Path(path).suffix.lower() == ".ts":
        return parse_ts(text, str(path))
    return parse_table(text, str(path), hints or TableHints())


def _read_npz(path: StrPath) -> SeriesFile:
    try:
        with np.load(path, allow_pickle=False) as archive:
            if sum(entry.file_size for entry in archive.zip.infolist()) > MAX_ARRAY_BYTES:
                raise CupressoError(f"{path}: it unpacks to more than {MAX_ARRAY_BYTES >> 30} GiB.")
            series, labels, lengths = (
                [archive[name] for name in archive if name.lower() in keys]
                for keys in (_SERIES_KEYS, _LABEL_KEYS, ("lengths",))
            )
            names = ", ".join(list(archive)[:6])
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CupressoError(
            f"{path}: cannot be read as an .npz of plain arrays: {error}"
        ) from error
    if len(series) != 1 or len(labels) > 1:
        raise CupressoError(
            f"{path}: expected an .npz with one array X and its labels y, but it holds {names}. "
            "Save a spreadsheet as CSV."
        )
    x, y = series[0], labels[0] if labels else None
    if not lengths:
        return SeriesFile(x, y)
    ends = lengths[0]
    is_whole = x.ndim > 1 and ends.shape == x.shape[:1] and ends.dtype.kind in "iu"
    if not is_whole or not ((ends >= 1) & (ends <= x.shape[1])).all():
        raise CupressoError(f"{path}: lengths must give each series of X its number of steps.")
    return SeriesFile([values[:end] for values, end in zip(x, ends, strict=True)], y)
