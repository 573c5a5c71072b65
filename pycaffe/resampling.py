"""Spline resampling of images, with the numbers of scikit-image's `resize` and SciPy's `zoom`.

pycaffe calls those two. Both are linear and work an axis at a time, so each output row is a
weighted sum of a few input rows, and blurring or fitting a spline only widens that window.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import comb, factorial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_ORDER = 5

# A sample's influence on a fitted spline shrinks by a factor of 0.43 or less with each step.
_SPLINE_REACH = 20


@dataclass(frozen=True)
class _Taps:
    """Output i is the sum over t of weights[i, t] * input[first[i] + t]."""

    first: NDArray[np.intp]
    weights: Floats

    @property
    def indices(self) -> NDArray[np.intp]:
        return self.first[:, np.newaxis] + np.arange(self.weights.shape[1])

    def after_filter(self, kernel: Floats) -> "_Taps":
        """Return taps that read the input as if a symmetric filter had run over it first."""
        count, width = self.weights.shape
        wider = np.zeros((count, width + len(kernel) - 1))
        for tap in range(width):
            wider[:, tap : tap + len(kernel)] += self.weights[:, tap, np.newaxis] * kernel
        return _Taps(self.first - len(kernel) // 2, wider)

    def within(self, size: int) -> "_Taps":
        """Return the taps for an input that is surrounded by zeros."""
        return _Taps(self.first, self.weights * ((self.indices >= 0) & (self.indices < size)))


def resize(image: NDArray[Any], sizes: Sequence[int], order: int, mirrors: bool = False) -> Floats:
    """Resize so that the images' outer edges align. Shrinking blurs first.

    Beyond the edges lie zeros or, with `mirrors`, the image's mirror.
    """

    def taps(old: int, new: int) -> _Taps:
        def bounded(each: _Taps) -> _Taps:
            return each if mirrors else each.within(old)

        spline = bounded(_spline_taps((np.arange(new) + 0.5) * (old / new) - 0.5, order))
        if new >= old:
            return spline
        return bounded(spline.after_filter(_gaussian((old / new - 1) / 2)))

    return _resample(image, sizes, taps)


def zoom(image: NDArray[Any], sizes: Sequence[int], order: int) -> Floats:
    """Resize so that the centres of the corner pixels align, with a mirror image beyond."""

    def taps(old: int, new: int) -> _Taps:
        return _spline_taps(np.arange(new, dtype=np.float64) * ((old - 1) / max(new - 1, 1)), order)

    return _resample(image, sizes, taps)


def _resample(
    image: NDArray[Any], sizes: Sequence[int], plan: Callable[[int, int], _Taps]
) -> Floats:
    for size in sizes:
        if size != len(image):
            image = _apply(plan(len(image), size), np.ascontiguousarray(image))
        image = image.swapaxes(0, 1)
    return np.asarray(image, np.float64)


def _apply(taps: _Taps, image: NDArray[Any]) -> Floats:
    period = max(2 * len(image) - 2, 1)
    mirrored = np.minimum(taps.indices % period, -taps.indices % period)
    result = np.zeros((len(mirrored), *image.shape[1:]))
    for rows, weights in zip(mirrored.T, taps.weights.T, strict=True):
        result += weights[:, np.newaxis, np.newaxis] * image[rows]
    return result


def _spline_taps(positions: Floats, order: int) -> _Taps:
    first = np.floor(positions - (order - 1) / 2).astype(np.intp)
    distances = (positions - first)[:, np.newaxis] - np.arange(order + 1)
    taps = _Taps(first, _b_spline(distances, order) if order else np.ones_like(distances))
    if order < 2:
        return taps
    # From order 2 on a B-spline smooths, which its inverse filter undoes at the samples.
    offsets = np.arange(-_SPLINE_REACH, _SPLINE_REACH + 1.0)
    spectrum = np.fft.fft(np.fft.ifftshift(_b_spline(offsets, order)))
    return taps.after_filter(np.fft.fftshift(np.fft.ifft(1 / spectrum)).real.astype(np.float64))


def _b_spline(x: Floats, n: int) -> Floats:
    reach = (n + 1) / 2 - np.abs(x)
    terms = [(-1) ** k * comb(n + 1, k) * np.maximum(reach - k, 0) ** n for k in range(n + 1)]
    return np.asarray(np.sum(terms, axis=0) / factorial(n))


def _gaussian(sigma: float) -> Floats:
    radius = int(4 * sigma + 0.5)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return np.asarray(bell / bell.sum())
