"""Pooling over regions. Their bins are irregular, so this runs on the host."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Gradients, Layer, exactly
from ..core.registry import register

Array = NDArray[Any]
Bins = tuple[int, list[slice], list[slice]]  # the image, and the rows and columns of the grid


class RegionLayer(Layer):
    """Fills a grid of bins for each region of an image."""

    bottom_count = exactly(2)
    grid: tuple[int, int]

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        x, regions = bottoms
        if x.rank != 4 or not regions.shape:
            raise self.error(
                f"it takes (N, C, H, W) and regions of (R, 5), not {x.shape} and {regions.shape}."
            )
        shape = self.checked_shape((regions.shape[0], self._channels(x.shape[1]), *self.grid))
        return ops.host(partial(self._pool, shape), bottoms, [shape])

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return ops.host(
            self._scatter_gradient,
            [*context.bottoms, *context.gradients],
            [context.bottoms[0].shape],
        )

    def _channels(self, given: int) -> int:
        return given

    def _extent(self, corners: Array) -> tuple[Array, Array]:
        """Return the regions' starts on the map and their sizes, each as (R, 2) of x and y."""
        raise NotImplementedError

    def _pool(self, shape: Shape, x: Array, regions: Array) -> list[Array]:
        raise NotImplementedError

    def _scatter_gradient(self, x: Array, regions: Array, dy: Array) -> list[Array]:
        raise NotImplementedError

    def _pooled_sides(self) -> tuple[int, int]:
        (block,) = self.settings
        param = getattr(self.spec, block)
        if 0 in (param.pooled_h, param.pooled_w):
            raise self.error(f"set pooled_h and pooled_w in {block}.", block)
        return param.pooled_h, param.pooled_w

    def _split_regions(self, regions: Array, image_count: int) -> tuple[list[int], Array]:
        """Returns the number of each region's image, and the corners as (R, 4)."""
        # Forks build a net whose regions have any shape, since scripts reshape them before a pass.
        if regions.size != 5 * len(regions):
            raise self.error(f"the regions must be (R, 5), not {regions.shape}.")
        regions = regions.reshape(-1, 5).astype(np.float32)
        images = regions[:, 0]
        if not (np.isfinite(regions).all() and ((images >= 0) & (images < image_count)).all()):
            raise self.error(f"a region is not finite, or names none of the {image_count} images.")
        return images.astype(int).tolist(), regions[:, 1:]


class _RegionPooling(RegionLayer):
    """Its bins are made of whole pixels."""

    def _bins(self, shape: Shape, regions: Array) -> Iterator[Bins]:
        images, corners = self._split_regions(regions, shape[0])
        starts, sizes = self._extent(corners)
        ends = []
        for axis, (count, limit) in zip(
            (1, 0), zip(self.grid, shape[2:], strict=True), strict=True
        ):
            marks = np.arange(count + 1, dtype=np.float32) * (sizes[:, axis, None] / count)
            # Whole starts are added last, or float32 would round a mark across a pixel's edge.
            whole = starts[:, axis, None] if self.spec.type == "ROIPooling" else 0
            marks += starts[:, axis, None] - whole
            pairs = np.stack([np.floor(marks[:, :-1]) + whole, np.ceil(marks[:, 1:]) + whole], 2)
            ends.append(pairs.clip(0, limit).astype(int).tolist())
        for image, rows, columns in zip(images, *ends, strict=True):
            yield image, [slice(*pair) for pair in rows], [slice(*pair) for pair in columns]


@register("ROIPooling")
class ROIPooling(_RegionPooling):
    """Fast R-CNN's maximum over each bin of a grid on each region. An empty bin gives 0.

    The second bottom is (R, 5), in rows of image, left, top, right and bottom, which
    `spatial_scale` takes to the first bottom's pixels. The top is (R, C, pooled_h, pooled_w).
    Cascade R-CNN's `pad_ratio` widens each region on every side by that share of its size.
    """

    settings = ("roi_pooling_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self.grid = self._pooled_sides()

    def _extent(self, corners: Array) -> tuple[Array, Array]:
        param = self.spec.roi_pooling_param
        corners = _rounded(padded(corners, param.pad_ratio) * np.float32(param.spatial_scale))
        return corners[:, :2], np.maximum(corners[:, 2:] - corners[:, :2] + 1, 1)

    def _pool(self, shape: Shape, x: Array, regions: Array) -> list[Array]:
        y = np.zeros((shape[0], *self.grid, shape[1]), x.dtype)
        pixels = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
        for bins, (image, rows, columns) in zip(y, self._bins(x.shape, regions), strict=True):
            left, right = columns[0].start, columns[-1].stop
            lines = np.zeros((len(rows), right - left, shape[1]), x.dtype)
            for line, row in zip(lines, rows, strict=True):
                if row.stop > row.start:
                    pixels[image, row, left:right].max(0, out=line)
            for j, column in enumerate(columns):
                if column.stop > column.start:
                    lines[:, column.start - left : column.stop - left].max(1, out=bins[:, j])
        return [y.transpose(0, 3, 1, 2)]

    def _scatter_gradient(self, x: Array, regions: Array, dy: Array) -> list[Array]:
        dx, channels = np.zeros_like(x), np.arange(x.shape[1])
        for gradient, (image, rows, columns) in zip(dy, self._bins(x.shape, regions), strict=True):
            for i, j in np.ndindex(self.grid):
                if (window := x[image, :, rows[i], columns[j]]).size:
                    down, across = np.divmod(
                        window.reshape(len(window), -1).argmax(1), window.shape[2]
                    )
                    dx[image, channels, rows[i].start + down, columns[j].start + across] += (
                        gradient[:, i, j]
                    )
        return [dx]


@register("PSROIPooling")
class PSROIPooling(_RegionPooling):
    """R-FCN's mean over each bin of a grid on each region, in which each bin has its own channels.

    With G = `group_size`, the first bottom has `output_dim` * G * G channels and the top is
    (R, output_dim, G, G). Regions are as for ROIPooling.
    """

    settings = ("psroi_pooling_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self.grid = (self.spec.psroi_pooling_param.group_size,) * 2

    def _channels(self, given: int) -> int:
        outputs = self.spec.psroi_pooling_param.output_dim
        if not 0 < given == outputs * self.grid[0] ** 2:
            message = f"output_dim times group_size squared must be the {given} channels."
            raise self.error(message, *self.settings)
        return outputs

    def _extent(self, corners: Array) -> tuple[Array, Array]:
        scale = np.float32(self.spec.psroi_pooling_param.spatial_scale)
        starts, stops = _rounded(corners[:, :2]) * scale, (_rounded(corners[:, 2:]) + 1) * scale
        return starts, np.maximum(stops - starts, np.float32(0.1))

    def _pool(self, shape: Shape, x: Array, regions: Array) -> list[Array]:
        y, maps = np.zeros(shape, x.dtype), x.reshape(len(x), *shape[1:], *x.shape[2:])
        for bins, (image, rows, columns) in zip(y, self._bins(x.shape, regions), strict=True):
            for i, j in np.ndindex(self.grid):
                if (window := maps[image, :, i, j, rows[i], columns[j]]).size:
                    bins[:, i, j] = window.sum((1, 2)) / window[0].size
        return [y]

    def _scatter_gradient(self, x: Array, regions: Array, dy: Array) -> list[Array]:
        maps = np.zeros((len(x), *dy.shape[1:], *x.shape[2:]), x.dtype)
        for gradient, (image, rows, columns) in zip(dy, self._bins(x.shape, regions), strict=True):
            for i, j in np.ndindex(self.grid):
                if (window := maps[image, :, i, j, rows[i], columns[j]]).size:
                    window += gradient[:, i, j, None, None] / window[0].size
        return [maps.reshape(x.shape)]


def padded(corners: Array, ratio: float) -> Array:
    """Moves the sides of regions, given as (R, 4), outwards by `ratio` times their sizes."""
    margins = (corners[:, 2:] - corners[:, :2] + 1) * np.float32(ratio)
    return np.asarray(corners + np.hstack([-margins, margins]))


def _rounded(values: Array) -> Array:
    """Round halves away from zero, as C does."""
    return np.asarray(np.trunc(values + np.copysign(np.float32(0.5), values)))
