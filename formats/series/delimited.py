"""Delimited text as people save it: any separator, titles, comments and blank rows."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, repeat
from typing import IO

import numpy as np
import pandas as pd

from ...errors import CupressoError
from .header import COMPARED_ROWS, MAX_TITLES, Row, find_header
from .numbers import is_number
from .table import SAMPLED_CELLS, Table

MAX_CELLS, MAX_COLUMNS = 1 << 29, 200_000
_QUOTED = re.compile(r'"[^"]*"')
_HEAD_CHARACTERS = 1 << 19
# Each chunk costs pandas some time for each column, so a wide table gets larger chunks.
_CHUNK_CELLS, _MIN_CHUNK_ROWS = 200_000, 500
_TOTALS = ("total", "totals", "sum", "grand total")


class DelimitedTable(Table):
    """Finds the separator and the header in the first lines, and leaves the rest to pandas.

    `markers` are further names of columns, which show that a row is the header.
    """

    def __init__(
        self, source: Callable[[], IO[bytes]], encoding: str, name: str, markers: Collection[str]
    ) -> None:
        self._source, self._encoding, self.name = source, encoding, name
        with self._open() as file:
            head = file.readlines(_HEAD_CHARACTERS) + list(islice(file, 4))
        if any("\0" in line for line in head):
            raise self._not_text()
        lines = [line for line in head if line.strip() and not line.startswith("# ")]
        self.separator = _separator(lines[: MAX_TITLES + COMPARED_ROWS][-COMPARED_ROWS:])
        self._columns = self._count_columns()
        sampled = islice(self._rows(head), SAMPLED_CELLS // self._columns + MAX_TITLES)
        rows = [Row(line, [cell.strip() for cell in cells]) for line, cells in sampled]
        self.header, start = find_header(rows, name, markers)
        self._first_line = rows[start].line
        self.sample = [row.cells for row in rows[start:]]
        self.width = len(self.header) or self._columns
        self._columns = max(self._columns, self.width)

    def chunks(self, texts: Collection[int], mark: str) -> Iterator[pd.DataFrame]:
        with self._open(self._first_line) as file:
            reader = pd.read_csv(
                file,
                sep=r"\s+" if self.separator == " " else self.separator,
                names=range(self._columns),
                index_col=False,
                dtype=dict.fromkeys(texts, object),
                decimal=mark,
                na_values=["", "?", "nan", "NaN", "NAN"],
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,  # so that the index counts lines
                low_memory=False,
                chunksize=max(_CHUNK_CELLS // self._columns, _MIN_CHUNK_ROWS),
            )
            for chunk in reader:
                chunk.index += self._first_line
                chunk = self._data_rows(chunk)
                if len(chunk):
                    self._check(chunk)
                    yield chunk

    def ends(self, first: int, last: int) -> tuple[list[str], list[str], set[int]]:
        firsts, lasts, places = [], [], set()
        with self._open(self._first_line) as file:
            for _, record in self._rows(file):
                if record != self.header:
                    place = last if self.header else len(record) - 1
                    firsts.append(record[first].strip() if first < len(record) else "")
                    lasts.append(record[place].strip() if place < len(record) else "")
                    places.add(place)
        return firsts, lasts, places

    @contextmanager
    def _open(self, first_line: int = 1) -> Iterator[IO[str]]:
        try:
            with io.TextIOWrapper(self._source(), self._encoding) as file:
                if file.read(1) != "\N{BYTE ORDER MARK}":
                    file.seek(0)
                for _ in range(first_line - 1):
                    file.readline()
                yield file
        except UnicodeError as error:
            raise self._not_text() from error
        except (pd.errors.ParserError, OverflowError) as error:
            reason = str(error).strip().removeprefix("Error tokenizing data. C error: ")
            raise CupressoError(f"{self.name}: {reason}. Is a quote left open?") from error

    def _not_text(self) -> CupressoError:
        return CupressoError(
            f"{self.name}: this is not text in {self._encoding}. Give its --encoding, such as "
            "cp1252 or utf-16-le. Files of series are CSV, .tsv, .xlsx, .ts or .npz."
        )

    def _count_columns(self) -> int:
        """Return the most cells that a line may have. pandas pads every row to that many."""
        with self._open() as file:
            if self.separator == " ":
                counts = np.fromiter(map(len, map(str.split, file)), np.int32)
            else:
                counts = np.fromiter(map(str.count, file, repeat(self.separator)), np.int32) + 1
        columns = int(counts.max(initial=1))
        if columns > MAX_COLUMNS or columns * len(counts) > MAX_CELLS:
            raise CupressoError(
                f"{self.name}: it has {len(counts):,} lines of up to {columns:,} cells. A table "
                f"may have {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Give an .npz."
            )
        return columns

    def _rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """Yield the rows that are neither blank nor comments."""
        lines = ("\n" if line.startswith("# ") else line for line in lines)
        if self.separator == " ":
            lines = (line.strip() + "\n" for line in lines)
        reader, line = csv.reader(lines, delimiter=self.separator, skipinitialspace=True), 1
        try:
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, f"{error}. Is a quote left open?") from error

    def _data_rows(self, chunk: pd.DataFrame) -> pd.DataFrame:
        """Drop blank rows, comments, and the headers of files that were joined."""
        first = chunk[0]
        is_other = first.isna().to_numpy(copy=True)
        if first.dtype.kind not in "fiub":
            codes, cells = pd.factorize(first)
            cells = [str(cell).strip().lstrip("\N{BYTE ORDER MARK}") for cell in cells.tolist()]
            is_suspect = [x[:1] in ("", "#") or [x] == self.header[:1] for x in cells]
            is_other |= np.isin(codes, np.flatnonzero(is_suspect))
        suspects = chunk[is_other].dropna(how="all")
        for line, row in zip(suspects.index, suspects.to_numpy(object), strict=True):
            cells = ["" if pd.isna(cell) else str(cell).strip() for cell in row]
            is_comment = cells[0].startswith("# ") or (cells[0], self.separator) == ("#", " ")
            is_header = bool(self.header) and all(
                is_number(name) or name == cell.lstrip("\N{BYTE ORDER MARK}")
                for name, cell in zip(self.header, cells, strict=False)
            )
            is_other[line - chunk.index[0]] = is_comment or is_header or not any(cells)
        return chunk[~is_other] if is_other.any() else chunk

    def _check(self, chunk: pd.DataFrame) -> None:
        beyond = chunk.iloc[:, self.width :].notna().to_numpy()
        if beyond.any():
            row = beyond.any(1).argmax()
            count = self.width + np.flatnonzero(beyond[row])[-1] + 1
            raise self.error(
                chunk.index[row],
                f"there are {count} cells under a header of {self.width}. If commas are decimal "
                "marks, separate the cells with semicolons.",
            )
        last = chunk[0].iloc[-1]
        if str(last).strip().lower() in _TOTALS and (chunk[0] == last).sum() == 1:
            raise self.error(chunk.index[-1], "this looks like a row of totals. Remove it.")


def _separator(lines: Sequence[str]) -> str:
    """Detect the separator. If another one is present, commas are decimal marks."""
    bare = [_QUOTED.sub("x", line).strip() for line in lines]
    return next((x for x in "\t;|," if 2 * sum(x in line for line in bare) > len(bare)), " ")
