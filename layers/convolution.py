from collections.abc import Sequence
from math import prod

from ..backends.expr import Expr, Shape, total
from ..backends.geometry import ConvGeometry, Window
from ..backends.program import Program
from ..backends.tensor import Tensor
from .broadcasts import aligned
from .layer import Affine, Flow, Gradients, Layer, at_least
from .registry import register
from .windows import CONVOLUTION, Sliding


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

    def forward(
        self, ops: Program, bottoms: Sequence[Tensor], then: Affine | None = None
    ) -> Sequence[Expr]:
        """If it `can_fold`, `then` is applied at no cost, and there is no backward pass."""
        shape, axis, param = bottoms[0].shape, self._sliding.axis, self._param
        window = self.window_for(shape)
        if shape[axis] != self._channels:
            raise self.error(
                f"the weights take {self._channels} channels, but the bottom has shape {shape}."
            )
        if any(x.shape != shape for x in bottoms):
            raise self.error(f"the bottoms must have one shape, not {[x.shape for x in bottoms]}.")
        self._geometry = ConvGeometry(window, param.group, param.engine == param.CAFFE)
        self._images = [self._as_images(ops, x) for x in bottoms]
        weights, tops = self._weights(ops), []
        bias: Expr | None = self.blobs[1].data if param.bias_term else None
        if then:
            weights = ops.copy(weights * aligned(ops.map(then.gain), 0, weights.rank))
            bias = then.shift if bias is None else bias * then.gain + then.shift
        for x in self._images:
            y = self._filtered(ops, x, weights)
            if bias is not None:
                y = y + aligned(ops.map(bias), 0, 1 + window.rank)
            tops.append(ops.reshape(y, (*shape[:axis], *y.shape[1:])[: len(shape)]))
        return tops

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        dxs, dws, dbs = [], [], []
        for bottom, x, gradient in zip(flow.bottoms, self._images, flow.gradients, strict=True):
            dy = self._as_images(ops, gradient)
            dbs.append(ops.reshape(ops.sum(dy, (0, *range(2, dy.rank))), dy.shape[1:2]))
            dx, dw = self._gradients(ops, x, self._weights(ops), dy)
            dxs.append(ops.reshape(dx, bottom.shape))
            dws.append(ops.reshape(dw, self.blobs[0].shape))
        return [*dxs, total(dws), total(dbs)]

    def _filter_counts(self) -> tuple[int, int]:
        return self._param.num_output, self._channels // self._param.group

    def window_for(self, shape: Shape) -> Window:
        return self._sliding.window_over(self, shape)

    def _filtered(self, ops: Program, x: Tensor, weights: Tensor) -> Expr:
        return ops.convolve(x, weights, self._geometry)

    def _gradients(self, ops: Program, x: Tensor, weights: Tensor, dy: Tensor) -> tuple[Expr, Expr]:
        return ops.convolve_gradients(x, weights, dy, self._geometry)

    def _as_images(self, ops: Program, x: Tensor) -> Tensor:
        axis = self._sliding.axis
        shape = (prod(x.shape[:axis]), x.shape[axis], *(x.shape[axis + 1 :] or (1,)))
        return ops.channels_last(ops.reshape(x, shape))

    def _weights(self, ops: Program) -> Tensor:
        weights = self.blobs[0].data
        return ops.reshape(weights, (*weights.shape[:2], *self._geometry.window.kernel))
