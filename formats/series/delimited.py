"""Delimited text as people save it: any separator, titles, comments and blank rows."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, repeat
from typing import IO

import numpy as np
import pandas as pd

from ...errors import CupressoError
from .header import COMPARED_ROWS, MAX_TITLES, Row, find_header
from .table import SAMPLED_CELLS, Table

MAX_CELLS, MAX_COLUMNS = 1 << 29, 200_000
_QUOTED = re.compile(r'"[^"]*"')
_HEAD_CHARACTERS = 1 << 18
_CHUNK_CHARACTERS, _MAX_QUOTED_LINES = 1 << 19, 100
_WIDE = 64  # columns
_BOM = "\N{BYTE ORDER MARK}"
_MISSING = ("", "?", "nan", "NaN", "NAN")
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
        self.height, self._columns = self._measure()
        sampled = islice(self._rows(head), SAMPLED_CELLS // self._columns + MAX_TITLES)
        rows = [Row(line, [cell.strip() for cell in cells]) for line, cells in sampled]
        header, start = find_header(rows, name, markers)
        self.header = header.cells if header else []
        self._header_line = head[header.line - 1] if header else ""
        self._first_line = rows[start].line
        self.sample = [row.cells for row in rows[start:]]
        self.width = len(self.header) or self._columns
        self._columns = max(self._columns, self.width)

    def chunks(self, texts: Collection[int], mark: str) -> Iterator[pd.DataFrame]:
        number = self._first_line
        with self._open(number) as file:
            while lines := self._next_lines(file):
                chunk = None
                if self._columns >= _WIDE:
                    chunk = self._parse_regular(lines, texts, mark)
                if chunk is None:
                    chunk = self._parse(lines, texts, mark)
                chunk.index += number
                number += len(lines)
                if chunk[0].isna().any():
                    chunk = chunk.dropna(how="all")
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
                if file.read(1) != _BOM:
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

    def _measure(self) -> tuple[int, int]:
        """Return the number of lines, and the most cells in one. pandas pads rows to that many."""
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
        return len(counts), columns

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

    def _next_lines(self, file: IO[str]) -> list[str]:
        """Return a chunk's lines, with blanks for comments and for the headers of joined files."""
        lines = file.readlines(_CHUNK_CHARACTERS * min(self._columns // _WIDE + 1, 8))
        text = "".join(lines)
        if text.count('"') % 2:  # A quoted cell goes on in the next line.
            for line in islice(file, _MAX_QUOTED_LINES):
                lines.append(line)
                if line.count('"') % 2:
                    break
        header = self._header_line
        if "# " not in text and not (header and header in text):
            return lines
        return ["\n" if x.startswith("# ") or x.lstrip(_BOM) == header else x for x in lines]

    def _parse(self, lines: Sequence[str], texts: Collection[int], mark: str) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO("".join(lines).encode()),
            sep=r"\s+" if self.separator == " " else self.separator,
            names=range(self._columns),
            index_col=False,
            dtype=dict.fromkeys(texts, object),
            decimal=mark,
            na_values=_MISSING,
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,  # so that the index counts lines
            low_memory=False,
        )

    def _parse_regular(
        self, lines: Sequence[str], texts: Collection[int], mark: str
    ) -> pd.DataFrame | None:
        """Parse full rows of plain numbers, or return None if there is anything else in them.

        pandas takes some time for each column, so NumPy is many times faster in a wide table.
        """
        if mark != "." or not all(map(str.strip, lines)):
            return None
        cells: dict[int, list[str | None]] = {column: [] for column in texts}

        def keep(column: int, cell: str) -> float:
            cells[column].append(None if cell.strip() in _MISSING else cell)
            return 0

        try:
            values = np.loadtxt(
                lines,
                delimiter=None if self.separator == " " else self.separator,
                converters={column: partial(keep, column) for column in texts},
                comments=None,
                quotechar='"',
                ndmin=2,
                encoding=None,
            )
        except ValueError:
            return None
        if values.shape != (len(lines), self._columns):
            return None
        chunk = pd.DataFrame(values, copy=False)
        for column, own in cells.items():
            chunk[column] = np.array(own, object)
        return chunk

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
