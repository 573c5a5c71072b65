from collections.abc import Sequence

from ..backends.expr import Expr
from ..backends.program import Program
from ..backends.tensor import Tensor
from .layer import Flow, Gradients
from .loss import Loss
from .registry import register


@register("EuclideanLoss")
class EuclideanLoss(Loss):
    """The sum of (a - b)^2, over twice the batch size. The samples need only match in size."""

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        a, b = bottoms
        self._difference = a - self.shaped_like(ops, b, a)
        return [ops.sum(self._difference * self._difference) / (2 * self.batch_size(a))]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        a, b = flow.bottoms
        da = self._difference * (flow.gradients[0] / self.batch_size(a))
        return [da, ops.reshape(-da, b.shape)]
