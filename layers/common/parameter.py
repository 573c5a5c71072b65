from collections.abc import Sequence

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Gradients, Layer, exactly
from ..core.registry import register


@register("Parameter")
class Parameter(Layer):
    """Has no bottom, and gives its one parameter as its top. That has `shape` and starts at 0."""

    bottom_count = exactly(0)
    settings = ("parameter_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self.add_blob(tuple(self.spec.parameter_param.shape.dim))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        # A copy, because a top is still read after the update that changes the parameter.
        return [ops.copy(self.blobs[0].data)]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return context.gradients
