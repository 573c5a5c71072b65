from collections.abc import Sequence
from math import prod

from ...backends.ir.expr import sign
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.broadcasts import aligned
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register


@register("Reduction")
class Reduction(Layer):
    """`coeff` times the SUM, MEAN, ASUM (of |x|) or SUMSQ (of x * x) over `axis` and all after it.

    The top keeps the axes before `axis`, so by default it is a scalar.
    """

    settings = ("reduction_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[float]:
        (x,), param = bottoms, self.spec.reduction_param
        axis = self.axis(param.axis, x.shape)
        count = prod(x.shape[axis:]) if param.operation == param.MEAN else 1
        factor = param.coeff / max(count, 1)
        terms = {param.ASUM: abs(x), param.SUMSQ: x * x}.get(param.operation, x)
        sums = ops.reshape(ops.sum(terms, range(axis, x.rank)), x.shape[:axis])
        return Forward([sums * factor], factor)

    def backward(self, ops: Program, context: BackwardContext[float]) -> Gradients:
        (x,), (dy,), param = context.bottoms, context.gradients, self.spec.reduction_param
        factor = context.saved
        dx = aligned(dy, 0, x.rank).broadcast_to(x.shape) * factor
        slope = {param.ASUM: sign(x), param.SUMSQ: x * 2}.get(param.operation)
        return [ops.like(dx if slope is None else dx * slope, x)]
