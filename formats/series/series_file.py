"""The result of the time series readers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from .options import TableOptions


@dataclass(frozen=True)
class SeriesFile:
    """`groups`, and each array in `ids` and `times`, has one value for each series."""

    series: Any  # an array of (series, steps, channels), or a list of (steps, channels)
    labels: NDArray[Any] | None
    task: str | None = None  # if the file declares it
    label_place: str = ""  # first or last, if no header names the labels
    columns: Sequence[str] = ()  # the header's names for the steps, or for the channels
    options: TableOptions | None = None  # with which to read a later table in the same way
    groups: NDArray[Any] | None = None  # The series of a group stay together in any split.
    ids: tuple[tuple[str, NDArray[Any]], ...] = ()  # the name and values of each column of ids
    times: tuple[NDArray[Any], NDArray[Any]] | None = None  # of the first and the last step
    has_free_axes: bool = False  # Nothing in an .npz says which axis is the time.
    notes: Sequence[str] = ()  # what was read and what was left out, for the log and the report
