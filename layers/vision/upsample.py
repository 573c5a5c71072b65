from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr, Shape, to_int
from ...backends.ir.geometry import Window
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, channels_last, gather, positions_along
from ..core.error_flag import DeferredError
from ..core.layer import BackwardContext, Count, Gradients, Layer
from ..core.registry import register

_BLOCK = "upsample_param"


@register("Upsample")
class Upsample(Layer):
    """With one bottom, YOLO's resize: each pixel is repeated `scale` times on both axes.

    With two, SegNet's unpooling: each value goes where the second bottom, the second top of a MAX
    Pooling, says, and the rest is 0. A side is then `upsample_h` or `upsample_w`, or else `scale`
    times the bottom's, less 1 with `pad_out_h` or `pad_out_w`. If that Pooling's windows tile its
    input, `pool_size` is filled in from it, and no step runs on the host.
    """

    bottom_count = Count(1, 2)
    settings = (_BLOCK,)

    @property
    def scales(self) -> tuple[int, int]:
        param = self.spec.upsample_param
        return param.scale_h or param.scale, param.scale_w or param.scale

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        x, param, (down, across) = bottoms[0], self.spec.upsample_param, self.scales
        if x.rank != 4 or bottoms[-1].shape != x.shape or not down * across:
            shapes = [bottom.shape for bottom in bottoms]
            raise self.error(f"it takes a scale above 0 and images of one shape, not {shapes}.")
        height = param.upsample_h or x.shape[2] * down - param.pad_out_h
        width = param.upsample_w or x.shape[3] * across - param.pad_out_w
        shape = self.checked_shape((*x.shape[:2], height, width))
        if len(bottoms) == 2 and param.pool_size:
            return [self._unpool_tiles(ops, x, bottoms[1], shape[2:])]
        if len(bottoms) == 2:
            return ops.host(partial(unpool, self, shape), bottoms, [shape])
        if shape[2:] != (x.shape[2] * down, x.shape[3] * across):
            raise self.error("with one bottom, the size follows from scale alone.", _BLOCK)
        y = Tensor.dense(shape, order=channels_last(4))
        blocks = self._blocks(ops, y)
        ops.assign(blocks, x[:, :, :, None, :, None].broadcast_to(blocks.shape))
        return [y]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        (dy,) = context.gradients
        if len(context.bottoms) == 1:
            return [ops.sum(self._blocks(ops, dy), (3, 5))[:, :, :, 0, :, 0]]
        planes = ops.reshape(dy, (*dy.shape[:2], dy.shape[2] * dy.shape[3], 1))
        return [gather(planes, context.bottoms[1], 2)]

    def _blocks(self, ops: Program, y: Tensor) -> Tensor:
        down, across = self.scales
        return ops.reshape(
            y, (*y.shape[:2], y.shape[2] // down, down, y.shape[3] // across, across)
        )

    def _unpool_tiles(self, ops: Program, x: Tensor, places: Tensor, size: Shape) -> Tensor:
        """Where windows do not overlap, unpooling is the gradient of the pooling."""
        tile, (height, width) = self.checked_shape(self.spec.upsample_param.pool_size), size
        if len(tile) != 2 or 0 in (*tile, *size):
            raise self.error(f"windows of {tile} cannot tile a top of {size}.", _BLOCK)
        top, left = (positions_along(x.shape, axis) * n for axis, n in enumerate(tile, 2))
        from_corner = to_int(places) - (top * width + left)
        row = to_int((from_corner + 0.5) / width)
        column = from_corner - row * width
        is_in_window = (from_corner >= 0) & (row < tile[0]) & (column < tile[1])
        is_in_top = (top + row < height) & (left + column < width)
        deferred_error = DeferredError(
            self.about("index "),
            " lies outside its pooling window. Set upsample_h and upsample_w to the size of the "
            "Pooling layer's bottom.",
        )
        self.context.session.error_flag.watch(
            ops, ~(is_in_window & is_in_top), places, deferred_error
        )
        window = Window(size, x.shape[2:], tile, tile, (0, 0), (1, 1))
        return ops.pool_gradient(x, window, ops.map(to_int(places)))


def unpool(layer: Layer, shape: Shape, x: NDArray[Any], places: NDArray[Any]) -> list[NDArray[Any]]:
    y = np.zeros((shape[0] * shape[1], shape[2] * shape[3]), x.dtype)
    if not ((places >= 0) & (places < y.shape[1])).all():
        message = f"an index lies outside a top of {shape[2:]}. Set upsample_h and upsample_w."
        raise layer.error(message)
    if x.size:
        np.put_along_axis(y, places.reshape(len(y), -1).astype(np.intp), x.reshape(len(y), -1), 1)
    return [y.reshape(shape)]
