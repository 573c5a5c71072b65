"""Pooling over regions by bilinear interpolation, which rounds no coordinate.

Interpolation is separable, so a region's top is (row weights) x (map) x (column weights).
"""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np

from ....backends.ir.expr import Shape
from ...core.registry import register
from ...detection.roi_pooling import Array, RegionLayer, padded

_MAX_SAMPLES = 4096  # On one axis of one bin. This bounds the time that a wild region takes.


class _Interpolating(RegionLayer):
    def _weights(self, start: float, size: float, bins: int, pixels: int) -> Array:
        """Returns (bins, pixels): the share of each pixel in each bin, along one axis."""
        raise NotImplementedError

    def _pool(self, shape: Shape, x: Array, regions: Array) -> list[Array]:
        y = np.zeros(shape, x.dtype)
        for bins, (window, down, across) in zip(y, self._windows(x, regions), strict=True):
            bins[...] = np.einsum("ih,chw,jw->cij", down, x[window], across, optimize=True)
        return [y]

    def _scatter_gradient(self, x: Array, regions: Array, dy: Array) -> list[Array]:
        dx = np.zeros_like(x)
        for bins, (window, down, across) in zip(dy, self._windows(x, regions), strict=True):
            dx[window] += np.einsum("ih,cij,jw->chw", down, bins, across, optimize=True)
        return [dx]

    def _windows(
        self, x: Array, regions: Array
    ) -> Iterator[tuple[tuple[int | slice, ...], Array, Array]]:
        """Yields the part of `x` that each region reads, and its row and column weights."""
        images, corners = self._split_regions(regions, len(x))
        for image, start, size in zip(images, *self._extent(corners), strict=True):
            rows, down = _trimmed(self._weights(start[1], size[1], self.grid[0], x.shape[2]))
            columns, across = _trimmed(self._weights(start[0], size[0], self.grid[1], x.shape[3]))
            yield (image, slice(None), rows, columns), down.astype(x.dtype), across.astype(x.dtype)


@register("ROIAlign")
class ROIAlign(_Interpolating):
    """Mask R-CNN's mean of bilinear samples in each bin of a grid, as Detectron computes it.

    The bottoms and the top are those of ROIPooling. A bin has `sampling_ratio` samples on each
    axis or, by default, its size rounded up. With `aligned`, regions move back by half a pixel and
    may be smaller than one, as in Detectron2. With a `roi_pooling_param`, see ROIGridAlign.
    """

    settings = ("roi_align_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self.grid = self._pooled_sides()
        if self.spec.roi_align_param.sampling_ratio > _MAX_SAMPLES:
            raise self.error(f"sampling_ratio must be at most {_MAX_SAMPLES}.", *self.settings)

    def _extent(self, corners: Array) -> tuple[Array, Array]:
        param = self.spec.roi_align_param
        corners = corners * np.float32(param.spatial_scale)
        starts, sizes = corners[:, :2], corners[:, 2:] - corners[:, :2]
        return (starts - 0.5, sizes) if param.aligned else (starts, np.maximum(sizes, 1))

    def _weights(self, start: float, size: float, bins: int, pixels: int) -> Array:
        samples = self.spec.roi_align_param.sampling_ratio
        if samples <= 0:
            samples = min(ceil(size / bins), _MAX_SAMPLES)
        if samples <= 0:
            return np.zeros((bins, pixels))
        points = start + (np.arange(bins * samples) + 0.5) * size / (bins * samples)
        weights = _linear_weights(points, pixels, reach=1)
        return np.asarray(weights.reshape(bins, samples, pixels).mean(1))


@register("ROIGridAlign")
class ROIGridAlign(_Interpolating):
    """Cascade R-CNN's ROIAlign: one bilinear sample at each corner of each bin of a grid.

    The top is (R, C, pooled_h + 1, pooled_w + 1), and a 2 x 2 Pooling with stride 1 follows it.
    `pad_ratio` widens each region on every side by that share of its size.
    """

    settings = ("roi_pooling_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        height, width = self._pooled_sides()
        self.grid = height + 1, width + 1

    def _extent(self, corners: Array) -> tuple[Array, Array]:
        param = self.spec.roi_pooling_param
        corners = padded(corners, param.pad_ratio) * np.float32(param.spatial_scale) - 0.5
        return corners[:, :2], corners[:, 2:] - corners[:, :2]

    def _weights(self, start: float, size: float, bins: int, pixels: int) -> Array:
        if size <= 0:
            return np.zeros((bins, pixels))
        points = start + np.arange(bins, dtype=np.float32) * (size / (bins - 1))
        return _linear_weights(points, pixels, reach=0.5)


def _linear_weights(points: Array, pixels: int, reach: float) -> Array:
    """Returns (points, pixels). Up to `reach` outside the map, a point takes the edge's value."""
    is_near = (points >= -reach) & (points <= pixels - 1 + reach)
    distances = np.abs(points.clip(0, pixels - 1)[:, None] - np.arange(pixels))
    return np.asarray(np.maximum(1 - distances, 0) * is_near[:, None])


def _trimmed(weights: Array) -> tuple[slice, Array]:
    """Returns the range of the pixels that have any weight, and their weights."""
    used = np.flatnonzero(weights.any(0))
    span = slice(used[0], used[-1] + 1) if used.size else slice(0, 0)
    return span, weights[:, span]
