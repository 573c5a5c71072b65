from collections.abc import Sequence
from math import prod

from ..backends.expr import Expr, Shape, total
from ..backends.geometry import ConvGeometry, Window
from ..backends.program import Program
from ..backends.tensor import Tensor
from .layer import Flow, Gradients, Layer, at_least
from .registry import register
from .windows import per_axis

_BLOCK = "convolution_param"


@register("Convolution")
class Convolution(Layer):
    """Convolves over all axes after `axis`. Several bottoms share the weights, each with its top.

    Weights are (num_output, channels / group, *kernel). `engine: CAFFE` rules out Winograd's
    algorithm.
    """

    bottom_count = top_count = at_least(1)
    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.convolution_param
        if len(self.spec.top) != len(shapes):
            raise self.error("it needs one top for each bottom.")
        self._axis = self.axis(param.axis, shapes[0])
        self._channels, rank = shapes[0][self._axis], len(shapes[0]) - self._axis - 1
        self._kernel = per_axis(self, _BLOCK, "kernel_size", rank, None if rank else 1)
        self._stride = per_axis(self, _BLOCK, "stride", rank, 1)
        self._pad = per_axis(self, _BLOCK, "pad", rank, 0)
        self._dilation = per_axis(self, _BLOCK, "dilation", rank, 1)
        if param.num_output == 0:
            raise self.error(f"set num_output in {_BLOCK}.", _BLOCK)
        for count, what in ((self._channels, "channels"), (param.num_output, "outputs")):
            if param.group == 0 or count % param.group:
                message = f"{count} {what} do not divide into {param.group} groups."
                raise self.error(message, _BLOCK, "group")
        shape = (param.num_output, self._channels // param.group, *self._kernel)
        self.add_blob(shape, param.weight_filler)
        if param.bias_term:
            self.add_blob((param.num_output,), param.bias_filler)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        shape = bottoms[0].shape
        expected = (*shape[: self._axis], self._channels, *shape[self._axis + 1 :])
        if len(shape) != self._axis + 1 + len(self._kernel) or shape != expected:
            raise self.error(
                f"the weights take {self._channels} channels and {len(self._kernel)} spatial "
                f"axes, but the bottom has shape {shape}."
            )
        if any(x.shape != shape for x in bottoms):
            raise self.error(f"the bottoms must have one shape, not {[x.shape for x in bottoms]}.")
        output = self._output_sizes(shape[self._axis + 1 :])
        self._geometry = self._geometry_for(shape[self._axis + 1 :], output)
        self._images = [ops.channels_last(self._as_images(ops, x)) for x in bottoms]
        tops = []
        for x in self._images:
            y: Expr = ops.convolve(x, self._weights(ops), self._geometry)
            if self._param.bias_term:
                y = y + ops.reshape(self.blobs[1].data, (y.shape[1], *[1] * (x.rank - 2)))
            tops.append(ops.reshape(y, (*shape[: self._axis], y.shape[1], *output)))
        return tops

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        dxs, dws, dbs = [], [], []
        for bottom, x, gradient in zip(flow.bottoms, self._images, flow.gradients, strict=True):
            dy = ops.channels_last(self._as_images(ops, gradient))
            dbs.append(ops.reshape(ops.sum(dy, (0, *range(2, dy.rank))), dy.shape[1:2]))
            dx, dw = ops.convolve_gradients(x, self._weights(ops), dy, self._geometry)
            dxs.append(ops.reshape(dx, bottom.shape))
            dws.append(ops.reshape(dw, self.blobs[0].shape))
        return [*dxs, total(dws), total(dbs)]

    def _output_sizes(self, sizes: Shape) -> Shape:
        output = []
        for a, size in enumerate(sizes):
            room = size + 2 * self._pad[a] - self._dilation[a] * (self._kernel[a] - 1) - 1
            # C divides toward zero, so a kernel a little larger than the input gives one output.
            output.append(int(room / self._stride[a]) + 1)
        if min(output, default=1) < 1:
            raise self.error(
                f"the kernel {self._kernel} does not fit into an input of {sizes} with pad "
                f"{self._pad}. Use a larger input, more pad or a smaller kernel."
            )
        return tuple(output)

    def _geometry_for(self, sizes: Shape, output: Shape) -> ConvGeometry:
        window = Window(sizes, output, self._kernel, self._stride, self._pad, self._dilation)
        if not sizes:  # the primitive wants a spatial axis
            window = Window((1,), (1,), (1,), (1,), (0,), (1,))
        self.checked_shape(window.reach)
        return ConvGeometry(window, self._param.group, self._param.engine == self._param.CAFFE)

    def _as_images(self, ops: Program, x: Tensor) -> Tensor:
        batch, channels = prod(x.shape[: self._axis]), x.shape[self._axis]
        return ops.reshape(x, (batch, channels, *(x.shape[self._axis + 1 :] or (1,))))

    def _weights(self, ops: Program) -> Tensor:
        weights = self.blobs[0].data
        return ops.reshape(weights, (*weights.shape[:2], *(self._kernel or (1,))))
