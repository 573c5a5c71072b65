from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ...backends.ir.expr import Shape
from ...backends.ir.geometry import Window
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos.fields import given_fields
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register
from .patches import col2im, patches, tap_axes
from .window_settings import CONVOLUTION, Sliding

_FOR_WEIGHTS = ("num_output", "group", "bias_term", "weight_filler", "bias_filler")


class _Saved(NamedTuple):
    window: Window
    swap: Shape  # the transpose that exchanges the axes of taps and outputs


@register("Im2col")
class Im2col(Layer):
    """Lays each window of a convolution out along the channel axis.

    A bottom of (batch, channels, *sizes) gives a top of (batch, channels * taps, *outputs). Kernel,
    stride, pad, dilation and `axis` are as for Convolution.
    """

    settings = (CONVOLUTION,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._sliding = Sliding.of(self, shapes[0])
        for name in given_fields(self.spec.convolution_param):
            if name in _FOR_WEIGHTS:
                self.warn(f"{name} has no effect on an Im2col layer.", CONVOLUTION, name)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        (x,), axis = bottoms, self._sliding.axis
        window = self._sliding.window_over(self, x.shape)
        images = ops.reshape(x, (prod(x.shape[:axis]), x.shape[axis], *window.input))
        windows = patches(ops, images, window)
        swap = (0, 1, *tap_axes(windows), *range(2, images.rank))
        shape = (*x.shape[:axis], x.shape[axis] * window.taps, *window.output)[: x.rank]
        y = ops.reshape(ops.dense(windows.transpose(*swap)), shape)
        return Forward([y], _Saved(window, swap))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        shape, axis = context.bottoms[0].shape, self._sliding.axis
        window, swap = context.saved
        split = (prod(shape[:axis]), shape[axis], *window.kernel, *window.output)
        parts = ops.reshape(context.gradients[0], split).transpose(*swap)
        return [ops.reshape(col2im(ops, parts, window), shape)]
