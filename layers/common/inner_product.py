from collections.abc import Sequence
from math import prod
from typing import ClassVar, NamedTuple

from ...backends.ir.expr import Expr, Shape, sqrt
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos import caffe_pb2 as pb
from ..core.layer import BackwardContext, FanIn, Forward, Gradients, Layer
from ..core.registry import register


class Operands(NamedTuple):
    rows: Tensor  # (samples, inputs)
    weights: Tensor  # (num_output, inputs)


@register("InnerProduct")
class InnerProduct(Layer):
    """A fully connected layer over all axes from `axis` on.

    Weights are (num_output, inputs), or the other way round with `transpose`.

    With AMSoftmax's `normalize`, each output's weights are first scaled to length 1. In TRAIN the
    scaled weights replace the stored ones, and the gradient is that of the scaled weights.
    """

    settings: ClassVar[tuple[str, ...]] = ("inner_product_param",)
    weights_eps = 1e-6  # Added to the squared length of weights that are normalised.

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self._product_settings()
        if param.num_output == 0:
            raise self.error(f"set num_output in {self.settings[0]}.", *self.settings)
        shape = (param.num_output, prod(shapes[0][self.axis(param.axis, shapes[0]) :]))
        self.add_blob(shape[::-1] if param.transpose else shape, param.weight_filler)
        if param.bias_term:
            self.add_blob((param.num_output,), param.bias_filler)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Operands]:
        x, weights = bottoms[0], self._weights
        axis = self.axis(self._param.axis, x.shape)
        if (inputs := prod(x.shape[axis:])) != weights.shape[1]:
            raise self.error(
                f"the weights take {weights.shape[1]} inputs, "
                f"but a bottom of shape {x.shape} gives {inputs}."
            )
        rows = ops.reshape(x, (prod(x.shape[:axis]), inputs))
        if self._param.normalize:
            weights = self._unit_weights(ops)
        y: Expr = ops.matmul(rows, weights.transpose())
        if self._param.bias_term:
            y = y + self.blobs[1].data
        return Forward(
            [ops.reshape(y, (*x.shape[:axis], weights.shape[0]))], Operands(rows, weights)
        )

    def backward(self, ops: Program, context: BackwardContext[Operands]) -> Gradients:
        x, weights = context.saved
        dy = ops.reshape(context.gradients[0], (x.shape[0], weights.shape[0]))
        dx = ops.reshape(ops.matmul(dy, weights), context.bottoms[0].shape)
        left, right = (x, dy) if self._param.transpose else (dy, x)
        return [dx, ops.matmul(left.transpose(), right), ops.sum(dy, 0)[0]]

    def fan_in(self, index: int) -> FanIn:
        if index == 0 and self._param.transpose:
            return FanIn(self.blobs[0].shape, (0,))
        return super().fan_in(index)

    def _product_settings(self) -> pb.InnerProductParameter:
        return self.spec.inner_product_param

    def _unit_weights(self, ops: Program) -> Tensor:
        weights = self._weights
        unit = weights / sqrt(ops.sum(weights * weights, 1) + self.weights_eps)
        if not self.is_training:
            return ops.map(unit)
        ops.assign(weights, unit)
        return weights

    @property
    def _weights(self) -> Tensor:
        weights = self.blobs[0].data
        return weights.transpose() if self._param.transpose else weights
