"""Files of time series: .ts, .npz and tables, which are CSV, UCR's .tsv or .xlsx."""

import os
import zipfile
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import CupressoError
from ...extras import import_optional
from ...files import StrPath, read_file, read_head
from .names import key_of
from .numbers import is_word
from .options import PLACES, ReadOptions
from .series_file import SeriesFile
from .series_ts import is_ts, parse_ts

MAX_TEXT_BYTES = 1 << 30
MAX_WORKBOOK_BYTES = 256 << 20
MAX_ARRAY_BYTES = 16 << 30
_TS_HEADER_BYTES = 1 << 20
_SERIES_KEYS = ("x", "data", "series", "x_train", "x_test", "arr_0")
_LABEL_KEYS = ("y", "label", "labels", "target", "targets", "y_train", "y_test", "arr_1")


def read_series(path: StrPath, options: ReadOptions | None = None) -> SeriesFile:
    """Read a file of series, detecting its format from the content."""
    options = options or ReadOptions()
    head = read_head(path, _TS_HEADER_BYTES)
    if not os.path.isfile(path):
        raise CupressoError(f"{path}: expected a file, but this is a pipe or a device.")
    is_zip = head.startswith((b"PK\x03\x04", b"PK\x05\x06"))
    if is_zip and not _is_workbook(path):
        _refuse_table_options(path, options, group="")
        return _read_npz(path, options)
    if os.path.getsize(path) > MAX_TEXT_BYTES:
        raise CupressoError(f"{path}: it is larger than the limit of {MAX_TEXT_BYTES >> 30} GiB.")
    if is_ts(head) or Path(path).suffix.lower() == ".ts":
        _refuse_table_options(path, options)
        return parse_ts(_ts_text(path, options.text.encoding), str(path), options.task)
    import_optional("pandas", "search", "Reading a table")
    from .series_table import parse_table
    from .sources import open_text, open_workbook

    if is_zip:
        return parse_table(open_workbook(path, _markers(options)), options)
    return parse_table(open_text(path, options.text.encoding, _markers(options)), options)


def read_frame(frame: Any, options: ReadOptions) -> SeriesFile:
    """Read a DataFrame as the same table in a file would be read."""
    from .series_table import parse_table
    from .table import FrameTable

    return parse_table(FrameTable(frame), options)


def _markers(options: ReadOptions) -> set[str]:
    """Return the names of columns that the options give. A row that has one is the header."""
    table = options.table
    names = [table.label_column, table.id_column, table.time_column, table.group, *table.channels]
    if options.training:
        names += [options.training.options.label_column, *options.training.columns]
    return {key_of(name) for name in names if is_word(name) and name.lower() not in PLACES}


def _refuse_table_options(path: StrPath, options: ReadOptions, **allowed: Any) -> None:
    """Refuse options that would have no effect. A later file may be of another kind."""
    given = replace(options.table, label_column="", **allowed)
    flags = [name for name, value in asdict(given).items() if value]
    if flags and options.training is None:
        raise CupressoError(f"{path}: --{flags[0]} is for tables, and this is none.")


def _ts_text(path: StrPath, encoding: str) -> str:
    try:
        return read_file(path, MAX_TEXT_BYTES).decode(encoding or "utf-8-sig")
    except UnicodeError as error:
        raise CupressoError(
            f"{path}: this is not text in {encoding or 'UTF-8'}. Give its --encoding, such as "
            "cp1252 or utf-16."
        ) from error


def _is_workbook(path: StrPath) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return Path(path).suffix.lower() == ".xlsx"  # Its reader says what is wrong.
    if "xl/workbook.xml" in sizes and sum(sizes.values()) > MAX_WORKBOOK_BYTES:
        raise CupressoError(
            f"{path}: it unpacks to more than {MAX_WORKBOOK_BYTES >> 20} MiB. Save it as CSV."
        )
    return "xl/workbook.xml" in sizes


def _read_npz(path: StrPath, options: ReadOptions) -> SeriesFile:
    group = "" if options.training else options.table.group.lower()
    try:
        with np.load(path, allow_pickle=False) as archive:
            if sum(entry.file_size for entry in archive.zip.infolist()) > MAX_ARRAY_BYTES:
                raise CupressoError(f"{path}: it unpacks to more than {MAX_ARRAY_BYTES >> 30} GiB.")
            series, labels, lengths, groups = (
                [archive[name] for name in archive if name.lower() in keys]
                for keys in (_SERIES_KEYS, _LABEL_KEYS, ("lengths",), (group,))
            )
            names = ", ".join(list(archive)[:6])
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CupressoError(
            f"{path}: cannot be read as an .npz of plain arrays: {error}"
        ) from error
    if len(series) != 1 or len(labels) > 1:
        raise CupressoError(
            f"{path}: expected an .npz with one array X and its labels y, but it holds {names}."
        )
    x, y = series[0], labels[0] if labels else None
    file = SeriesFile(x, y, has_free_axes=not lengths)
    if group:
        if not groups or groups[0].shape != x.shape[:1]:
            raise CupressoError(
                f'{path}: expected an array "{group}" with a value for each series.'
            )
        file = replace(file, groups=groups[0], notes=[f"Groups: {len(np.unique(groups[0]))}"])
    if not lengths:
        return file
    ends = lengths[0]
    is_whole = x.ndim > 1 and ends.shape == x.shape[:1] and ends.dtype.kind in "iu"
    if not is_whole or not ((ends >= 1) & (ends <= x.shape[1])).all():
        raise CupressoError(f"{path}: lengths must give each series of X its number of steps.")
    return replace(file, series=[values[:end] for values, end in zip(x, ends, strict=True)])
