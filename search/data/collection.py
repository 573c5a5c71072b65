"""Converts the collections of series that aeon and sktime use, DataFrames included."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import CupressoError
from .frames import column_order, is_frame, refuse_metadata
from .series import Series, Source, as_series, is_list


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
    if isinstance(x, Series):
        return Collection(x)
    if is_frame(x) and x.index.nlevels == 1 and x.size and np.ndim(x.iat[0, 0]) == 0:
        x = _matched(x, columns)
        collection = Collection(as_series(x.to_numpy(), "X"), _names(x))
    elif is_frame(x):
        x = _matched(x, columns)
        each = _by_index(x) if x.index.nlevels > 1 else _by_cell(x)
        collection = Collection(as_series(each, "X"), _names(x), has_named_channels=True)
    elif is_list(x) and all(map(is_frame, x)):
        columns = _names(_matched(next(iter(x)), columns))
        each = [_matched(frame, columns).to_numpy() for frame in x]
        collection = Collection(as_series(each, "X"), columns, has_named_channels=True)
    else:
        series = as_series(x, "X", channels_first is not False)
        # The estimator swaps the axes, so its model takes (series, steps, channels).
        collection = Collection(replace(series, source=Source()))
    layout = collection.series.layout
    if channels_first is None and layout.channels > layout.steps:
        raise CupressoError(
            f"X is read as {layout.channels} channels of {layout.steps} step(s). If that is right, "
            "give channels_first=True. For arrays of (series, steps, channels), give "
            "channels_first=False. The channels of a DataFrame are its columns."
        )
    return collection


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
    if not columns:
        refuse_metadata(frame, "X")
        return frame
    return frame.iloc[:, column_order(_names(frame), columns, "X")]


def _names(frame: Any) -> tuple[str, ...]:
    return tuple(map(str, frame.columns))
