"""Parses time stamps: numbers, dates, and times of day."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...errors import CupressoError
from .numbers import NumberFormat
from .table import Text

Seconds = NDArray[np.float64]

_DAY = 86400
_ISO_DATE = re.compile(r"\d{4}-\d\d-|\d{8}T")
_DATE_AND_CLOCK = r"^(.*?)[\sT,_]*((?<!\d)\d{1,2}:\d\d.*)?$"
_DAY_OR_MONTH_FIRST = r"(?<!\d)(\d{1,2})([-/.])(\d{1,2})\2(?:\d{4}|\d\d)$"
_CLOCKS = ("%H:%M:%S.%f", "%H:%M:%S", "%H:%M", "%H:%M:%S:%f", "%M:%S.%f")
_CLOCK_FORMATS = (
    *_CLOCKS,
    *(clock.replace("%H", "%I") + "%p" for clock in _CLOCKS[:3]),
    *(clock + zone for clock in _CLOCKS[:3] for zone in ("%z", "%Z")),
)


def joined_stamps(columns: Sequence[pd.Series]) -> pd.Series:
    """Return one column of stamps, in which a date stands before its time of day."""
    if len(columns) == 1:
        return columns[0]
    date, time = columns
    if not re.match(r"\s*\d{1,2}:\d\d", str(time.iloc[0])):
        return time
    # A spreadsheet gives a bare date the time 00:00:00.
    return date.astype(str).str.removesuffix(" 00:00:00") + " " + time.astype(str)


def readings_of(stamps: pd.Series, time_format: str, style: NumberFormat) -> list[Seconds]:
    """Return the times, with NaN for each that cannot be parsed. Numbers keep their own unit.

    There are two readings, day first and month first, if every date allows both.
    """
    if "%" in time_format:
        try:
            return [_parsed(stamps.astype(str).str.strip(), time_format)]
        except (ValueError, re.error) as error:
            raise CupressoError(f'--time_format is "{time_format}": {error}') from error
    if stamps.dtype.kind in "fiub":
        return [stamps.to_numpy(np.float64, na_value=np.nan)]
    if stamps.dtype.kind == "m":
        return [stamps.dt.total_seconds().to_numpy(np.float64)]
    if stamps.dtype.kind == "M" or _ISO_DATE.match(str(stamps.iloc[0])):
        seconds = _parsed(stamps, "ISO8601")
        if not np.isnan(seconds).any():
            return [seconds]
    text = Text.of(stamps)
    if style.parse(text.values[0]) is not None:
        return [np.array([style.parse(cell) for cell in text.values], np.float64)[text.codes]]
    parts = pd.Series(text.values).str.extract(_DATE_AND_CLOCK).fillna("")
    clocks = _clock_seconds(parts[1])[text.codes]
    if (parts[0] == "").all():
        # With no date, a jump back by more than half a day has passed midnight.
        clocks[(text.values == "")[text.codes]] = np.nan
        return [clocks if np.isnan(clocks).any() else np.unwrap(clocks, period=_DAY)]
    dates = Text.of(parts[0])
    readings = _date_seconds(pd.Series(dates.values), time_format)
    return [days[dates.codes][text.codes] + clocks for days in readings]


def _date_seconds(dates: pd.Series, time_format: str) -> list[Seconds]:
    fields = dates.str.extract(_DAY_OR_MONTH_FIRST)
    first, second = fields[0].astype(float), fields[2].astype(float)
    if time_format:
        orders = [time_format == "dayfirst"]
    elif first.isna().all():
        orders = [False]
    elif (first > 12).any() or (fields[1] == ".").any():
        orders = [not (second > 12).any() or (first > 12).any()]
    else:
        orders = [False] if (second > 12).any() else [True, False]
    # dateutil would find a date in a bare word or number, and swap a month above 12 with the day.
    dates = dates.where(dates.str.contains(r"\d{4}|\d\D+\d"))
    return [
        _parsed(dates.mask((second if is_day_first else first) > 12), "mixed", is_day_first)
        for is_day_first in orders
    ]


def _clock_seconds(clocks: pd.Series) -> Seconds:
    """Return the seconds since midnight, which are 0 where there is no time of day."""
    clocks = clocks.str.replace(",", ".").str.replace(r"\s", "", regex=True)
    seconds = np.where(clocks == "", 0, np.nan)
    for clock_format in _CLOCK_FORMATS:
        # A time with no date falls on the first day of 1900.
        if (is_open := np.isnan(seconds)).any():
            seconds[is_open] = _parsed(clocks[is_open], clock_format, origin="1900-01-01")
    return seconds


def _parsed(
    stamps: pd.Series, time_format: str, is_day_first: bool = False, origin: str = "2000-01-01"
) -> Seconds:
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(
            stamps, format=time_format, dayfirst=is_day_first, utc=True, errors="coerce"
        )
    seconds = (times - pd.Timestamp(origin, tz="UTC")).dt.total_seconds()
    return np.array(seconds, np.float64)
