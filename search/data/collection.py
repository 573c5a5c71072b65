"""Converts the collections of series that aeon and sktime use, DataFrames included."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import CupressoError
from .series import Series, as_series


@dataclass(frozen=True)
class Collection:
    series: Series
    columns: tuple[str, ...] = ()  # of the DataFrames, if it came in any
    has_named_channels: bool = False  # Otherwise the columns are steps.


def read_collection(x: Any, channels_first: bool | None, columns: Sequence[str] = ()) -> Collection:
    """Convert `x`. The columns of DataFrames are matched with `columns`, if there are any.

    `channels_first` gives the order of an array's axes. None means True, but refuses more
    channels than steps, since that is what the other order looks like.
    """
    if _is_frame(x) and x.index.nlevels == 1 and x.size and np.ndim(x.iat[0, 0]) == 0:
        x = _matched(x, columns)
        collection = Collection(as_series(x.to_numpy(), "X"), _names(x))
    elif _is_frame(x):
        x = _matched(x, columns)
        each = _by_index(x) if x.index.nlevels > 1 else _by_cell(x)
        collection = Collection(as_series(each, "X"), _names(x), has_named_channels=True)
    elif _is_list(x) and all(map(_is_frame, x)):
        columns = tuple(columns or _names(next(iter(x))))
        each = [_matched(frame, columns).to_numpy() for frame in x]
        collection = Collection(as_series(each, "X"), columns, has_named_channels=True)
    else:
        collection = Collection(_from_arrays(x, channels_first is not False))
    layout = collection.series.layout
    if channels_first is None and layout.channels > layout.steps:
        raise CupressoError(
            f"X is read as {layout.channels} channels of {layout.steps} step(s). If that is right, "
            "give channels_first=True. For arrays of (series, steps, channels), give "
            "channels_first=False. The channels of a DataFrame are its columns."
        )
    return collection


def _from_arrays(x: Any, channels_first: bool) -> Series:
    if channels_first and _is_list(x):
        x = [np.transpose(one) for one in x]
    elif channels_first and np.ndim(x) == 3:
        x = np.swapaxes(x, 1, 2)
    return as_series(x, "X")


def _by_index(frame: Any) -> list[Any]:
    """Split a frame whose index is (series, time). Series keep the order of their first rows."""
    if frame.index.nlevels != 2 or not frame.index.is_unique:
        raise CupressoError("The index of X must be (series, time), and no pair may occur twice.")
    return [part.sort_index().to_numpy() for _, part in frame.groupby(level=0, sort=False)]


def _by_cell(frame: Any) -> list[Any]:
    """Split a frame that has one channel of one series in each cell."""
    try:
        return [np.column_stack(list(row)) for row in frame.to_numpy()]
    except ValueError as error:
        raise CupressoError("The cells in a row of X must be series of one length.") from error


def _matched(frame: Any, columns: Sequence[str]) -> Any:
    names = _names(frame)
    if not columns or names == tuple(columns):
        return frame
    if sorted(names) != sorted(columns) or len(set(names)) < len(names):
        raise CupressoError(f"X has the columns {_listed(names)}, but needs {_listed(columns)}.")
    places = {name: place for place, name in enumerate(names)}
    return frame.iloc[:, [places[name] for name in columns]]


def _listed(names: Sequence[str]) -> str:
    return np.array2string(np.array(names), separator=", ", threshold=20, max_line_width=1000)


def _names(frame: Any) -> tuple[str, ...]:
    return tuple(map(str, frame.columns))


def _is_frame(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(x, "iloc")


def _is_list(x: Any) -> bool:
    is_ragged = getattr(x, "ndim", None) == 1 and x.dtype == object
    return (isinstance(x, list | tuple) or is_ragged) and len(x) > 0
