"""Conversions of BGR images of bytes, of shape (3, height, width), with OpenCV's ranges."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from .images import Pixels, saturate

_HUES = 180  # A hue is a byte, in units of two degrees.
_SHIFT = 12  # OpenCV divides by multiplying with a reciprocal that has this many binary places.


def bgr_to_hsv(pixels: Pixels) -> Pixels:
    blue, green, red = pixels.astype(np.int16)
    value = pixels.max(axis=0)
    spread = value - pixels.min(axis=0)
    # The position on the colour wheel, in sixths of a turn times the spread.
    wide = spread.astype(np.int16)
    is_red = red == value
    is_green = (green == value) & ~is_red
    is_blue = ~(is_red | is_green)
    # Masks multiply much faster than np.where chooses, when they change from pixel to pixel.
    turn = is_red * (green - blue) + is_green * (blue - red + 2 * wide)
    turn += is_blue * (red - green + 4 * wide)
    hue = _scaled_quotient(turn, spread, _HUES // 6).astype(np.int16)
    hue += (hue < 0) * np.int16(_HUES)
    saturation = _scaled_quotient(spread, value, 255)
    return np.stack([hue.astype(np.uint8), saturation.astype(np.uint8), value])


def hsv_to_bgr(pixels: Pixels) -> Pixels:
    """Convert to BGR. Hues from 180 on wrap around the colour wheel."""
    hue, saturation, value = pixels
    brightest = value.astype(np.float32)
    spread = brightest * saturation * np.float32(1 / 255)
    hues, result = hue.astype(np.intp), np.empty_like(pixels)
    for plane, absence in zip(result, _absences(), strict=True):
        plane[...] = np.rint(brightest - spread * absence.take(hues))
    return result


def bgr_to_ycrcb(pixels: Pixels) -> Pixels:
    blue, green, red = pixels.astype(np.int32)
    luma = _descale(1868 * blue + 9617 * green + 4899 * red)
    chromas = _descale((red - luma) * 11682) + 128, _descale((blue - luma) * 9241) + 128
    return saturate(np.stack([luma, *chromas]))


def ycrcb_to_bgr(pixels: Pixels) -> Pixels:
    luma, (redness, blueness) = pixels[0], pixels[1:].astype(np.int32) - 128
    changes = [29049 * blueness, -5636 * blueness - 11698 * redness, 22987 * redness]
    return saturate(luma + _descale(np.stack(changes)))


def _descale(values: NDArray[np.int32]) -> NDArray[np.int32]:
    """Round numbers that have 14 binary places."""
    return (values + (1 << 13)) >> 14


def _scaled_quotient(
    dividend: NDArray[np.integer], divisor: Pixels, scale: int
) -> NDArray[np.int32]:
    """Return scale * dividend / divisor, and 0 where the divisor is 0."""
    product = _reciprocals(scale).take(divisor) * dividend
    return np.asarray((product + (1 << (_SHIFT - 1))) >> _SHIFT)


@cache
def _reciprocals(scale: int) -> NDArray[np.int32]:
    return np.append(0, np.rint((scale << _SHIFT) / np.arange(1, 256))).astype(np.int32)


@cache
def _absences() -> NDArray[np.float32]:
    """Return, for blue, green and red at each hue, 0 where it is pure up to 1 where absent."""
    sixths = (np.arange(256) / (_HUES / 6) + np.array([[1], [3], [5]])) % 6
    return np.asarray(np.minimum(sixths, 4 - sixths).clip(0, 1), np.float32)
