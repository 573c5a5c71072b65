from collections.abc import Sequence

from ...backends.ir.expr import Expr
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients
from ..core.registry import register
from .base import Loss


@register("EuclideanLoss")
class EuclideanLoss(Loss):
    """The sum of (a - b)^2, divided by twice the batch size. Samples need only match in size."""

    rereads_bottoms = slice(0)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Expr]:
        a, b = bottoms
        difference = a - self.shaped_like(ops, b, a)
        loss = ops.sum(difference * difference) / (2 * self.batch_size(a))
        return Forward([loss], difference)

    def backward(self, ops: Program, context: BackwardContext[Expr]) -> Gradients:
        (a, b), difference = context.bottoms, context.saved
        da = difference * (context.gradients[0] / self.batch_size(a))
        return [da, ops.reshape(-da, b.shape)]
