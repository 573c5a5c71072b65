"""A table that pandas parses a chunk of rows at a time, and the arrays that are read from it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...errors import CupressoError
from .numbers import NumberFormat, is_numeral

Rows = NDArray[np.intp]
SAMPLED_CELLS = 100_000


class Table(ABC):
    name: str
    header: list[str]  # empty if there is none
    width: int
    height: int  # There are at most this many rows.
    sample: list[list[str]]  # the cells of the first rows
    separator = ""
    row_noun = "line"

    @abstractmethod
    def chunks(self, texts: Collection[int], mark: str) -> Iterator[pd.DataFrame]:
        """Yield the rows, indexed by their line. The columns `texts` keep their spelling."""

    @abstractmethod
    def ends(self, first: int, last: int) -> tuple[list[str], list[str], set[int]]:
        """Return each row's cell in the column `first`, its last cell, and where those are."""

    @property
    def names(self) -> list[str]:
        """The header, or else the numbers from 1, by which options then name the columns."""
        return self.header or [str(column + 1) for column in range(self.width)]

    def sampled(self, columns: Sequence[int]) -> Iterator[str]:
        return (row[column] for row in self.sample for column in columns if column < len(row))

    def error(self, line: int, message: str) -> CupressoError:
        return CupressoError(f"{self.name}:{line}: {message}")


class FrameTable(Table):
    """A DataFrame. A named index counts as columns, and an index of dates as the time."""

    row_noun = "row"

    def __init__(self, frame: pd.DataFrame) -> None:
        if isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex):
            frame = frame.rename_axis("timestamp")
        if any(frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        self.name, self.header = "The DataFrame", list(map(str, frame.columns))
        self.height, self.width = frame.shape
        if frame.empty:
            raise CupressoError("The DataFrame is empty.")
        self._frame = frame.set_axis(range(self.width), axis=1).reset_index(drop=True)
        head = self._frame.head(SAMPLED_CELLS // 10 // self.width + 1)
        # Only text shows a decimal mark.
        self.sample = [[x if isinstance(x, str) else "" for x in row] for row in head.to_numpy()]

    def chunks(self, texts: Collection[int], mark: str) -> Iterator[pd.DataFrame]:
        yield self._frame.copy(deep=False)

    def ends(self, first: int, last: int) -> tuple[list[str], list[str], set[int]]:
        return Text.of(self._frame[first]).cells(), Text.of(self._frame[last]).cells(), {last}

    def error(self, line: int, message: str) -> CupressoError:
        return CupressoError(f"{self.name}, row {line}: {message}")


@dataclass(frozen=True)
class Text:
    """A column of text. Row n holds `values[codes[n]]`, which is "" if the cell is empty."""

    codes: NDArray[np.int32]
    values: NDArray[np.object_]  # in the order of their first rows

    @staticmethod
    def of(column: Any) -> "Text":
        codes, found = pd.factorize(column, use_na_sentinel=False)
        cells = [
            "" if is_missing else str(cell).strip()
            for cell, is_missing in zip(found.tolist(), pd.isna(found), strict=True)
        ]
        merged, values = pd.factorize(np.array(cells, object))
        return Text(merged.astype(np.int32)[codes], values)

    @staticmethod
    def joined(parts: Sequence["Text"]) -> "Text":
        whole = Text.of(np.concatenate([part.values for part in parts]))
        starts = np.cumsum([0, *(len(part.values) for part in parts[:-1])])
        codes = [whole.codes[start:][x.codes] for start, x in zip(starts, parts, strict=True)]
        return Text(np.concatenate(codes), whole.values)

    def at(self, rows: Rows | slice | int) -> Any:
        return self.values[self.codes[rows]]

    def cells(self) -> list[str]:
        return list(self.at(slice(None)))


@dataclass(frozen=True)
class Wanted:
    """The columns to read, by their numbers from 0."""

    numbers: Sequence[int] = ()
    texts: Sequence[int] = ()
    times: Sequence[int] = ()  # These are numbers if all their cells are, and otherwise text.
    ends: Sequence[int] = ()  # A row's last cell is in one of these, and is taken out as text.


@dataclass(frozen=True)
class Cells:
    lines: NDArray[np.int32]
    values: NDArray[np.float32]  # (rows, columns), with NaN where a value is missing
    texts: dict[int, Text]  # The rows' last cells are under LAST.
    times: list[pd.Series]


LAST = -1


def read_cells(table: Table, wanted: Wanted, style: NumberFormat) -> Cells:
    lines, count = np.empty(table.height, np.int32), 0
    values = np.empty((table.height, len(wanted.numbers)), np.float32)
    texts: dict[int, list[Text]] = {column: [] for column in wanted.texts}
    times: list[list[pd.Series]] = [[] for _ in wanted.times]
    for chunk in table.chunks({*wanted.texts, *wanted.ends}, style.mark):
        for column in wanted.texts:
            texts[column].append(Text.of(chunk[column]))
        if wanted.ends:
            texts.setdefault(LAST, []).append(_take_last_cells(chunk, list(wanted.ends)))
        for column, parts in zip(wanted.times, times, strict=True):
            parts.append(chunk[column].copy())
        rows = slice(count, count + len(chunk))
        lines[rows], values[rows] = chunk.index, _numbers(table, chunk[list(wanted.numbers)], style)
        count = rows.stop
    if not count:
        raise CupressoError(f"{table.name}: there are no rows of numbers in it.")
    return Cells(
        lines[:count],
        values[:count],
        {column: Text.joined(texts.pop(column)) for column in list(texts)},
        [pd.concat(parts, ignore_index=True) for parts in times],
    )


def keys_of(cells: Cells, ids: Sequence[int]) -> NDArray[np.int32]:
    """Number the different combinations of these ids, in the order of their first rows."""
    keys = cells.texts[ids[0]].codes if ids else np.zeros(len(cells.lines), np.int32)
    for column in ids[1:]:
        text = cells.texts[column]
        keys = pd.factorize(keys.astype(np.int64) * len(text.values) + text.codes)[0]
    return keys.astype(np.int32, copy=False)


def _take_last_cells(chunk: pd.DataFrame, columns: list[int]) -> Text:
    cells = chunk[columns].to_numpy(object, copy=True)
    places = np.arange(len(cells)), -1 - pd.notna(cells)[:, ::-1].argmax(1)
    last = Text.of(cells[places])
    cells[places] = None
    chunk[columns] = cells
    return last


def _numbers(table: Table, chunk: pd.DataFrame, style: NumberFormat) -> NDArray[np.float32]:
    """Convert the chunk. Only the columns that pandas could not parse are read cell by cell."""
    is_parsed = np.array([dtype.kind in "fiub" for dtype in chunk.dtypes], bool)
    values = np.empty(chunk.shape, np.float32)
    with np.errstate(over="ignore"):
        values[:, is_parsed] = chunk.loc[:, is_parsed].to_numpy(np.float32, na_value=np.nan)
        for place in np.flatnonzero(~is_parsed):
            text = Text.of(chunk.iloc[:, place])
            parsed = [np.inf if x is None else x for x in map(style.parse, text.values)]
            values[:, place] = np.array(parsed)[text.codes]
    if np.isinf(values).any():
        row, place = np.argwhere(np.isinf(values))[0]
        cell, name = str(chunk.iat[row, place]).strip(), table.names[chunk.columns[place]]
        raise table.error(chunk.index[row], _not_a_number(cell, name, style))
    return values


def _not_a_number(cell: str, column: str, style: NumberFormat) -> str:
    if is_numeral(cell) and style.parse(cell) is None:
        return (
            f'"{cell[:40]}" is not a number with the decimal mark "{style.mark}". Use one decimal '
            "mark. If the other separates thousands, give --decimal=point or --decimal=comma."
        )
    return (
        f'"{cell[:40]}" is not a finite number. If the column "{column[:40]}" holds no '
        "measurements, name it in --ignore, --label_column, --time_column or --group."
    )
