from collections.abc import Sequence

from ..backends.expr import Expr
from ..backends.program import Program
from ..backends.tensor import Tensor
from .layer import BackwardContext, Forward, Gradients
from .loss import Loss
from .registry import register


@register("EuclideanLoss")
class EuclideanLoss(Loss):
    """The sum of (a - b)^2, over twice the batch size. The samples need only match in size."""

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Expr]:
        a, b = bottoms
        difference = a - self.shaped_like(ops, b, a)
        loss = ops.sum(difference * difference) / (2 * self.batch_size(a))
        return Forward([loss], difference)

    def backward(self, ops: Program, context: BackwardContext[Expr]) -> Gradients:
        (a, b), difference = context.bottoms, context.saved
        da = difference * (context.gradients[0] / self.batch_size(a))
        return [da, ops.reshape(-da, b.shape)]
