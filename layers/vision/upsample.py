from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, channels_last, gather
from ..core.layer import BackwardContext, Count, Gradients, Layer
from ..core.registry import register

_BLOCK = "upsample_param"


@register("Upsample")
class Upsample(Layer):
    """With one bottom, YOLO's resize: each pixel is repeated `scale` times on both axes.

    With two, SegNet's unpooling: each value goes where the second bottom, the second top of a MAX
    Pooling, says, and the rest is 0. A side is then `upsample_h` or `upsample_w`, or else `scale`
    times the bottom's, less 1 with `pad_out_h` or `pad_out_w`.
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


def unpool(layer: Layer, shape: Shape, x: NDArray[Any], places: NDArray[Any]) -> list[NDArray[Any]]:
    y = np.zeros((shape[0] * shape[1], shape[2] * shape[3]), x.dtype)
    if not ((places >= 0) & (places < y.shape[1])).all():
        message = f"an index lies outside a top of {shape[2:]}. Set upsample_h and upsample_w."
        raise layer.error(message)
    if x.size:
        np.put_along_axis(y, places.reshape(len(y), -1).astype(np.intp), x.reshape(len(y), -1), 1)
    return [y.reshape(shape)]
