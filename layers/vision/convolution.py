from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ...backends.ir.expr import Expr, Shape, total
from ...backends.ir.geometry import ConvGeometry, Window
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.broadcasts import aligned
from ..core.layer import Affine, BackwardContext, Forward, Gradients, Layer, at_least
from ..core.registry import register
from .window_settings import CONVOLUTION, Sliding


class _Saved(NamedTuple):
    images: Sequence[Tensor]  # the bottoms, as channels-last batches
    geometry: ConvGeometry


@register("Convolution")
class Convolution(Layer):
    """Convolves over all axes after `axis`. Several bottoms share the weights, each with its top.

    Weights are (num_output, channels / group, *kernel), and the bias is (num_output).
    `engine: CAFFE` rules out Winograd's algorithm. `force_nd_im2col` changes nothing.

    Beyond Caffe, `pad_end` is the padding after the input, and `pad` is then only that before it.
    A kernel of 4 keeps the length with `pad: 1 pad_end: 2`.
    """

    bottom_count = top_count = at_least(1)
    settings = (CONVOLUTION,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.convolution_param
        if len(self.spec.top) != len(shapes):
            raise self.error("it needs one top for each bottom.")
        self._sliding = Sliding.of(self, shapes[0])
        self._channels = shapes[0][self._sliding.axis]
        if param.num_output == 0:
            raise self.error(f"set num_output in {CONVOLUTION}.", CONVOLUTION)
        for count, what in ((self._channels, "channels"), (param.num_output, "outputs")):
            if param.group == 0 or count % param.group:
                message = f"{count} {what} do not divide into {param.group} groups."
                raise self.error(message, CONVOLUTION, "group")
        self.add_blob((*self._filter_counts(), *self._sliding.kernel), param.weight_filler)
        if param.bias_term:
            self.add_blob((param.num_output,), param.bias_filler)

    @property
    def can_fold(self) -> bool:
        return self._sliding.axis == 1 == len(self.spec.top)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        return self._forward(ops, bottoms, None)

    def forward_folded(self, ops: Program, bottoms: Sequence[Tensor], affine: Affine) -> Tensor:
        """Return the top after `affine`, which is folded into the weights and the bias.

        This needs `can_fold`, and there is no backward pass for it.
        """
        (top,) = self._forward(ops, bottoms, affine).tops
        self.checked_shape(top.shape)
        return ops.map(top)

    def _forward(
        self, ops: Program, bottoms: Sequence[Tensor], affine: Affine | None
    ) -> Forward[_Saved]:
        shape, axis, param = bottoms[0].shape, self._sliding.axis, self._param
        window = self.window_for(shape)
        if shape[axis] != self._channels:
            raise self.error(
                f"the weights take {self._channels} channels, but the bottom has shape {shape}."
            )
        if any(x.shape != shape for x in bottoms):
            raise self.error(f"the bottoms must have one shape, not {[x.shape for x in bottoms]}.")
        geometry = ConvGeometry(window, param.group, param.engine == param.CAFFE)
        images = [self._as_images(ops, x) for x in bottoms]
        weights, tops = self._weights(ops, geometry), []
        bias: Expr | None = self.blobs[1].data if param.bias_term else None
        if affine:
            weights = ops.copy(weights * aligned(ops.map(affine.gain), 0, weights.rank))
            bias = affine.shift if bias is None else bias * affine.gain + affine.shift
        for x in images:
            y = self._filtered(ops, x, weights, geometry)
            if bias is not None:
                y = y + aligned(ops.map(bias), 0, 1 + window.rank)
            tops.append(ops.reshape(y, (*shape[:axis], *y.shape[1:])[: len(shape)]))
        return Forward(tops, _Saved(images, geometry))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        images, geometry = context.saved
        dxs, dws, dbs = [], [], []
        for bottom, x, gradient in zip(context.bottoms, images, context.gradients, strict=True):
            dy = self._as_images(ops, gradient)
            dbs.append(ops.reshape(ops.sum(dy, (0, *range(2, dy.rank))), dy.shape[1:2]))
            dx, dw = self._gradients(ops, x, self._weights(ops, geometry), dy, geometry)
            dxs.append(ops.reshape(dx, bottom.shape))
            dws.append(ops.reshape(dw, self.blobs[0].shape))
        return [*dxs, total(dws), total(dbs)]

    def _filter_counts(self) -> tuple[int, int]:
        return self._param.num_output, self._channels // self._param.group

    def window_for(self, shape: Shape) -> Window:
        return self._sliding.window_over(self, shape)

    def _filtered(self, ops: Program, x: Tensor, weights: Tensor, geometry: ConvGeometry) -> Expr:
        return ops.convolve(x, weights, geometry)

    def _gradients(
        self, ops: Program, x: Tensor, weights: Tensor, dy: Tensor, geometry: ConvGeometry
    ) -> tuple[Expr, Expr]:
        return ops.convolve_gradients(x, weights, dy, geometry)

    def _as_images(self, ops: Program, x: Tensor) -> Tensor:
        axis = self._sliding.axis
        shape = (prod(x.shape[:axis]), x.shape[axis], *(x.shape[axis + 1 :] or (1,)))
        return ops.channels_last(ops.reshape(x, shape))

    def _weights(self, ops: Program, geometry: ConvGeometry) -> Tensor:
        weights = self.blobs[0].data
        return ops.reshape(weights, (*weights.shape[:2], *geometry.window.kernel))
