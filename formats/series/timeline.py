"""Puts the rows of each series or recording in order of time, and finds the gaps."""

import logging
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .numbers import NumberFormat
from .options import ReadOptions
from .stamps import Seconds, readings_of
from .table import Rows, Table

log = logging.getLogger(__name__)

Flags = NDArray[np.bool_]

_JITTER = 0.75  # A step may come this fraction of the usual one late.
_SHUFFLED = 0.25  # Rows are out of order if time goes back in more than this fraction of steps.


@dataclass(frozen=True)
class Timeline:
    """`order` lists the rows by series and time. The flags are of the rows in that order."""

    order: Rows
    is_first: Flags  # of its series or recording
    is_after_gap: Flags
    period: float | None = None  # the usual step
    repeats: int = 0  # how many rows have the time of the row before


def timeline_of(
    table: Table,
    keys: NDArray[np.int32],
    stamps: pd.Series | None,
    options: ReadOptions,
    style: NumberFormat,
) -> Timeline:
    """`keys` numbers each row's series or recording, and `stamps` is indexed by line."""
    order = np.argsort(keys, kind="stable")
    is_first = np.diff(keys[order], prepend=np.int32(-1)) != 0
    as_filed = Timeline(order, is_first, np.zeros_like(is_first))
    if stamps is None:
        return as_filed
    readings = readings_of(stamps, options.text.time_format, style)
    if not np.isfinite(readings[0]).all():
        row = np.isfinite(readings[0]).argmin()
        stamp = stamps.iloc[row]
        fact = "the time is missing." if pd.isna(stamp) else f'"{str(stamp)[:40]}" is not a time.'
        if options.text.time_format:
            raise table.error(stamps.index[row], f"{fact} Check --time_format.")
        remedy = "Rows keep the file's order, and gaps go unnoticed. See --time_format."
        log.warning("%s", table.error(stamps.index[row], f"{fact} {remedy}"))
        return as_filed
    timelines = [_in_time(as_filed, seconds, options) for seconds in readings]
    if len(timelines) == 1 or _are_alike(*timelines):
        return min(timelines, key=lambda timeline: timeline.period or 0)
    regular = [timeline for timeline in timelines if _are_alike(timeline, as_filed)]
    if not regular:
        row = (readings[0] != readings[1]).argmax()
        raise table.error(
            stamps.index[row],
            f'"{stamps.iloc[row]}" may have the day or the month first. Give '
            "--time_format=dayfirst or --time_format=monthfirst.",
        )
    return regular[0]


def _in_time(as_filed: Timeline, seconds: Seconds, options: ReadOptions) -> Timeline:
    order, is_first = as_filed.order, as_filed.is_first
    steps = _steps(seconds, order, is_first)
    back, forward = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
    # Where a recording's clock starts again, sorting would shuffle two stretches together.
    if back and (not options.table.window or back > _SHUFFLED * (back + forward)):
        # If the newest row is on top, so is the later of two rows with one stamp.
        ties = -order if back > forward else order
        order = order[np.lexsort((ties, seconds[order], is_first.cumsum()))]
        steps = _steps(seconds, order, is_first)
    repeats = int(np.count_nonzero(steps == 0))
    if not (steps > 0).any():
        return Timeline(order, is_first, steps < 0, None, repeats)
    period = float(np.quantile(steps[steps > 0], 0.5, method="lower", overwrite_input=True))
    longest = (1 + _JITTER + (options.table.max_gap or 0)) * period
    return Timeline(order, is_first, (steps < 0) | (steps > longest), period, repeats)


def _steps(seconds: Seconds, order: Rows, is_first: Flags) -> Seconds:
    """Return the time since the row before, or NaN for the first row of a series."""
    steps = seconds[order]
    steps[1:] = np.diff(steps)
    steps[is_first] = np.nan
    return steps


def _are_alike(one: Timeline, other: Timeline) -> bool:
    return np.array_equal(one.order, other.order) and np.array_equal(
        one.is_after_gap, other.is_after_gap
    )
