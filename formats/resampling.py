"""OpenCV's five ways to resize an image of bytes, of shape (channels, height, width).

Nearest and linear give OpenCV's pixels exactly, and the others give them to within one level.
Pillow's filters of the same names differ: they blur more as they shrink.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .images import Pixels, resize, saturate

# The old pixels that make each new one along an axis, and their weights. Both are (taps, new).
Taps = tuple[NDArray[Any], NDArray[Any]]


class Interpolation(Enum):
    NEAREST = auto()
    LINEAR = auto()
    AREA = auto()
    CUBIC = auto()
    LANCZOS4 = auto()


def resample(pixels: Pixels, height: int, width: int, method: Interpolation) -> Pixels:
    _, old_height, old_width = pixels.shape
    if method is Interpolation.LINEAR or (old_height, old_width) == (height, width):
        return resize(pixels, height, width)
    if method is Interpolation.NEAREST:
        return pixels[:, _nearest(old_height, height)].take(_nearest(old_width, width), axis=2)
    taps: Callable[[int, int], Taps]
    if method is Interpolation.AREA:
        taps = _covered if height <= old_height and width <= old_width else _straddled
    else:
        taps = _cubic if method is Interpolation.CUBIC else _lanczos
    rows, columns = taps(old_height, height), taps(old_width, width)
    # A plane at a time stays in the cache, and whole rows are what NumPy gathers quickly.
    return np.stack([saturate(_mix(_mix(plane, rows).T.copy(), columns)).T for plane in pixels])


def _mix(plane: NDArray[Any], taps: Taps) -> NDArray[np.float32]:
    """Return new rows, each a weighted sum of old ones. The edge rows repeat beyond the plane."""
    sources, weights = taps
    gathered = plane.take(sources.T.astype(np.intp), axis=0, mode="clip")
    return np.asarray(np.einsum("ntw,tn->nw", gathered, weights.astype(np.float32)))


def _step(old: int, new: int) -> float:
    """Return the distance between new pixels, rounded as OpenCV rounds it."""
    return 1 / (new / old)


def _nearest(old: int, new: int) -> NDArray[np.intp]:
    return (np.arange(new) * _step(old, new)).astype(np.intp).clip(max=old - 1)


def _covered(old: int, new: int) -> Taps:
    """Weight each old pixel by how much of it the new one covers."""
    step = _step(old, new)
    starts = np.arange(new) * step
    sources = np.floor(starts) + np.arange(int(np.ceil(step)) + 1)[:, None]
    shares = (np.minimum(sources + 1, starts + step) - np.maximum(sources, starts)).clip(0)
    return sources, shares / step


def _straddled(old: int, new: int) -> Taps:
    """Return the two taps of OpenCV's area filter for an image that grows along either axis."""
    first = np.floor(np.arange(new) * _step(old, new))
    beyond = (np.arange(1, new + 1) - (first + 1) * (new / old)).astype(np.float32).clip(0) % 1
    return np.stack([first, first + 1]), np.stack([1 - beyond, beyond])


def _cubic(old: int, new: int) -> Taps:
    """Return the taps of Keys' kernel with a = -0.75."""
    sources, d = _neighbours(old, new, reach=2)
    near, far = (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4)
    return sources, np.where(d <= 1, near, far)


def _lanczos(old: int, new: int) -> Taps:
    sources, distances = _neighbours(old, new, reach=4)
    weights = np.sinc(distances) * np.sinc(distances / 4)
    return sources, weights / weights.sum(axis=0)


def _neighbours(old: int, new: int, reach: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the `reach` old pixels on each side of each new one's centre, and their distances."""
    centres = (np.arange(new) + 0.5) * _step(old, new) - 0.5
    sources = np.floor(centres) + np.arange(1 - reach, reach + 1)[:, None]
    return sources, np.abs(sources - centres)
