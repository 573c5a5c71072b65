"""Recognises DataFrames without importing pandas, and checks the names of their columns."""

from collections.abc import Sequence
from typing import Any

from ...errors import CupressoError
from ...formats.series.names import is_metadata, key_of, listed, places_of


def is_frame(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(x, "iloc")


def names_of(frame: Any) -> tuple[str, ...]:
    """Return the names of the columns, or none if they are pandas' own numbers from 0."""
    names = tuple(map(str, frame.columns))
    return () if list(frame.columns) == list(range(len(names))) else names


def column_order(names: Sequence[str], wanted: Sequence[str], name: str) -> list[int]:
    """Return the place in `names` of each wanted column. There may be no others."""
    order = places_of(wanted, names)
    if order is None or len(names) != len(wanted):
        raise CupressoError(f"{name} has the columns {listed(names)}, but needs {listed(wanted)}.")
    return order


def refuse_metadata(frame: Any, name: str, trained: Sequence[str] = ()) -> None:
    """Refuse a column of times, ids or subjects, unless a model has been trained on it."""
    allowed = set(map(key_of, trained))
    if found := [x for x in names_of(frame) if is_metadata(x) and key_of(x) not in allowed]:
        raise CupressoError(
            f"{name} has the column(s) {listed(found)}, which would be taken for measurements. "
            "Drop them, or read the table with search.read_series. If they are measurements, give "
            "an array."
        )
