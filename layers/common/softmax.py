from collections.abc import Sequence

from ...backends.ir.expr import Expr, exp
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register


def softmax(ops: Program, x: Tensor, axis: int) -> Tensor:
    powers = ops.map(exp(x - ops.max(x, axis)))
    return ops.map(powers / ops.sum(powers, axis))


def softmax_gradient(ops: Program, y: Tensor, dy: Tensor, axis: int) -> Expr:
    return (dy - ops.sum(dy * y, axis)) * y


@register("Softmax")
class Softmax(Layer):
    """exp(x) divided by its sum along `axis`, which is 1 by default."""

    settings = ("softmax_param",)
    rereads_bottoms = slice(0)
    rereads_tops = True

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[int]:
        axis = self.axis(self.spec.softmax_param.axis, bottoms[0].shape)
        return Forward([softmax(ops, bottoms[0], axis)], axis)

    def backward(self, ops: Program, context: BackwardContext[int]) -> Gradients:
        axis = context.saved
        return [softmax_gradient(ops, context.tops[0], context.gradients[0], axis)]
