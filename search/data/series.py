"""Converts users' series, in any accepted form, to one checked array."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ...formats.series.options import TableOptions
from .frames import column_order, is_frame, names_of, refuse_metadata

log = logging.getLogger(__name__)

Floats = NDArray[np.float32]
Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Layout:
    """The input shape of a net. If `is_masked` is set, a series may have fewer steps."""

    steps: int
    channels: int
    is_masked: bool = False


@dataclass(frozen=True)
class Source:
    """The form in which series were given. A model takes later ones in the same form."""

    columns: tuple[str, ...] = ()  # the names of the channels, or of the steps in a row
    channels_first: bool = False  # Arrays were (series, channels, steps).
    table: TableOptions | None = None  # how a table was read


@dataclass(frozen=True)
class Series:
    """`values` is (series, steps, channels), with zeros after the end of a shorter series."""

    values: Floats
    lengths: Rows
    source: Source = Source()

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Rows | slice) -> "Series":
        return Series(self.values[rows], self.lengths[rows], self.source)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.layout.is_masked:
            raise ValueError("Series of unequal lengths make no array. Use each() for a list.")
        return np.array(self.values, dtype) if copy else np.asarray(self.values, dtype)

    @property
    def layout(self) -> Layout:
        _, steps, channels = self.values.shape
        return Layout(steps, channels, bool((self.lengths < steps).any()))

    @property
    def mask(self) -> NDArray[np.bool_]:
        return np.arange(self.values.shape[1]) < self.lengths[:, None]

    def each(self) -> list[Floats]:
        return [values[:length] for values, length in zip(self.values, self.lengths, strict=True)]

    def fitted_to(self, layout: Layout, name: str) -> "Series":
        """Pad the series to the layout's length, and resample those that are longer."""
        check_layout(self.layout, layout, name)
        if self.layout.steps == layout.steps:
            return self
        if longer := int((self.lengths > layout.steps).sum()):
            message = "%s: %d series are longer than any in training, and are squeezed to %d steps."
            log.warning(message, name, longer, layout.steps)
        each = [resampled(x, min(len(x), layout.steps)) for x in self.each()]
        return replace(_padded(each, layout.steps), source=self.source)

    def moments(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each channel's mean and standard deviation, which is 1 for a constant one."""
        count = self.lengths.sum()
        mean = self.values.sum((0, 1), np.float64) / count
        std = np.sqrt(sum(np.square(x - mean).sum(0) for x in self.each()) / count)
        return mean, np.where(std > 1e-7 * np.abs(mean) + 1e-30, std, 1)


def as_series(given: Any, name: str, channels_first: bool | None = False) -> Series:
    """Convert an array of (series, steps, channels) or (series, steps), or a list of series.

    With `channels_first`, arrays have the channels before the steps. With None they have not, but
    draw a warning if they look so. The channels of DataFrames in a list are their columns.
    """
    if isinstance(given, Series):
        return given
    series = _converted(given, name, bool(channels_first))
    if channels_first is None:
        warn_of_swapped_axes(series, name)
    return series


def warn_of_swapped_axes(series: Series, name: str) -> None:
    steps, channels = series.values.shape[1:]
    if steps < channels and not series.source.columns:
        message = (
            "%s is read as %d step(s) of %d channels. If its axes are swapped, give "
            "channels_first=True. If they are not, give channels_first=False."
        )
        log.warning(message, name, steps, channels)


def as_series_like(given: Any, name: str, source: Source) -> Series:
    """Convert series that come in the form `source`, and match their columns by name."""
    if isinstance(given, Series):
        series = given
    else:
        series = _converted(given, name, source.channels_first, source.columns)
    names, channels = series.source.columns, series.values.shape[2]
    are_steps = len(names) > channels
    # The name of one channel says nothing about the names of steps.
    is_same_kind = channels > 1 or are_steps == (len(source.columns) > 1)
    if not (names and source.columns and is_same_kind) or names == source.columns:
        return series
    order = column_order(names, source.columns, name)
    values = series.values.take(order, axis=1 if are_steps else 2)
    return Series(values, series.lengths, source)


def is_list(given: Any) -> bool:
    """Return whether this is a list of series, which may also be an array of objects."""
    is_ragged = getattr(given, "ndim", None) == 1 and given.dtype == object
    return (isinstance(given, list | tuple) or is_ragged) and len(given) > 0


def _converted(given: Any, name: str, channels_first: bool, trained: Sequence[str] = ()) -> Series:
    columns: tuple[str, ...] = ()
    if is_list(given) and all(map(is_frame, given)):
        given, columns = _frames_as_arrays(list(given), name, trained)
        channels_first = False
    elif is_frame(given):
        if given.index.nlevels > 1:
            raise CupressoError(
                f"{name} has an index of several levels, so its rows may be steps. Read it with "
                "search.read_series, or give an array."
            )
        refuse_metadata(given, name, trained)
        columns = names_of(given)
    if is_list(given):
        each = [_numbers(x, f"{name}[{n}]") for n, x in enumerate(given)]
        series = _from_list([x.T for x in each] if channels_first else each, name)
    else:
        values = _numbers(given, name)
        if values.ndim not in (2, 3) or not values.size:
            raise CupressoError(
                f"{name} has shape {values.shape}. Give (series, steps, channels), (series, steps) "
                "or a list of series."
            )
        if channels_first and values.ndim == 3:
            values = values.swapaxes(1, 2)
        series = Series(np.atleast_3d(values), np.full(len(values), values.shape[1]))
    _check_finite(series, name)
    return replace(series, source=Source(columns, channels_first))


def _frames_as_arrays(
    frames: Sequence[Any], name: str, trained: Sequence[str]
) -> tuple[list[Any], tuple[str, ...]]:
    """Return the frames' values with the columns in the order of the first, and their names."""
    refuse_metadata(frames[0], name, trained)
    columns, each = names_of(frames[0]), []
    for number, frame in enumerate(frames):
        values = frame.to_numpy()
        if (names := names_of(frame)) != columns:
            values = values[:, column_order(names, columns, f"{name}[{number}]")]
        each.append(values)
    return each, columns


def _check_finite(series: Series, name: str) -> None:
    for number, values in enumerate(series.values):
        if not np.isfinite(values).all():
            step, channel = np.argwhere(~np.isfinite(values))[0]
            what = (
                "NaN" if np.isnan(values[step, channel]) else "infinite, or too large for float32"
            )
            raise CupressoError(
                f"{name}: series {number} is {what} at step {step}, channel {channel}. Fill the "
                "gap or drop the series. Series of unequal length go in a list, with no padding."
            )


def check_layout(found: Layout, wanted: Layout, name: str) -> None:
    if found.channels == wanted.channels and (wanted.is_masked or found == wanted):
        return
    length = f"up to {wanted.steps}" if wanted.is_masked else str(wanted.steps)
    expected = f"{length} steps and {wanted.channels} channel(s)"
    steps = "unequal lengths" if found.is_masked else f"{found.steps} steps"
    remedy = "Give series like those that it is trained on."
    if (found.channels, found.steps) == (wanted.steps, wanted.channels):
        remedy = "The time and channel axes are swapped: give them in the order of training."
    raise CupressoError(
        f"{name}: the series have {steps} and {found.channels} channel(s), but the model takes "
        f"{expected}. {remedy}"
    )


def common_layout(first: Series, second: Series) -> Layout:
    """Return the layout for training on `first` and validating on `second`."""
    one, other = first.layout, second.layout
    if one.is_masked or other.is_masked:
        return Layout(max(one.steps, other.steps), one.channels, is_masked=True)
    return one


def resampled(values: Floats, steps: int) -> Floats:
    """Resample one series to `steps` by linear interpolation."""
    if len(values) == steps:
        return values
    old, new = np.arange(len(values)), np.linspace(0, len(values) - 1, steps)
    return np.stack([np.interp(new, old, channel) for channel in values.T], 1).astype(np.float32)


def _numbers(given: Any, name: str) -> Floats:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(given).astype(np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise CupressoError(f"{name} is not an array of numbers: {error}") from error


def _from_list(each: list[Floats], name: str) -> Series:
    each = [x[:, None] if x.ndim == 1 else x for x in each]
    for number, x in enumerate(each):
        if x.ndim != 2 or not x.size or x.shape[1] != each[0].shape[1]:
            raise CupressoError(
                f"{name}[{number}] has shape {x.shape}. Each series must be (steps, channels) or "
                "(steps,), with at least one step, and with as many channels as the first."
            )
    return _padded(each, max(map(len, each)))


def _padded(each: list[Floats], steps: int) -> Series:
    values = np.zeros((len(each), steps, each[0].shape[1]), np.float32)
    for row, x in zip(values, each, strict=True):
        row[: len(x)] = x
    return Series(values, np.array([len(x) for x in each]))
