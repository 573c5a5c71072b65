"""Converts users' series, in any accepted form, to one checked array."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError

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
class Series:
    """`values` is (series, steps, channels), with zeros after the end of a shorter series."""

    values: Floats
    lengths: Rows

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Rows | slice) -> "Series":
        return Series(self.values[rows], self.lengths[rows])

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
        return _padded([resampled(x, min(len(x), layout.steps)) for x in self.each()], layout.steps)

    def moments(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each channel's mean and standard deviation, which is 1 for a constant one."""
        count = self.lengths.sum()
        mean = self.values.sum((0, 1), np.float64) / count
        std = np.sqrt(sum(np.square(x - mean).sum(0) for x in self.each()) / count)
        return mean, np.where(std > 1e-7 * np.abs(mean) + 1e-30, std, 1)


def as_series(given: Any, name: str) -> Series:
    """Convert an array of (series, steps, channels) or (series, steps), or a list of series."""
    if isinstance(given, Series):
        return given
    is_list = isinstance(given, list | tuple) or (
        isinstance(given, np.ndarray) and given.dtype == object and given.ndim == 1
    )
    if is_list and len(given):
        series = _from_list([_numbers(x, f"{name}[{n}]") for n, x in enumerate(given)], name)
    else:
        values = _numbers(given, name)
        if values.ndim not in (2, 3) or not values.size:
            raise CupressoError(
                f"{name} has shape {values.shape}. Give (series, steps, channels), (series, steps) "
                "or a list of series."
            )
        series = Series(np.atleast_3d(values), np.full(len(values), values.shape[1]))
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
    return series


def check_layout(found: Layout, wanted: Layout, name: str) -> None:
    if found.channels == wanted.channels and (wanted.is_masked or found == wanted):
        return
    length = f"up to {wanted.steps}" if wanted.is_masked else str(wanted.steps)
    expected = f"{length} steps and {wanted.channels} channel(s)"
    steps = "unequal lengths" if found.is_masked else f"{found.steps} steps"
    remedy = "Give series like those that it is trained on."
    if (found.channels, found.steps) == (wanted.steps, wanted.channels):
        remedy = "The time and channel axes are swapped: give (series, steps, channels)."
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
