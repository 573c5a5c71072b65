from collections.abc import Sequence

from ...backends.ir.expr import Expr, maximum, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients
from ..core.registry import register
from .base import Loss
from .labels import read_labels


@register("HingeLoss")
class HingeLoss(Loss):
    """One class against all others, from scores and integer labels.

    It sums max(0, 1 - score) for the true class and max(0, 1 + score) for the others, or their
    squares with `norm: L2`, and divides by the batch size.
    """

    settings = ("hinge_loss_param",)
    rereads_bottoms = slice(0)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Expr]:
        scores, param = self.as_rows(ops, bottoms[0]), self.spec.hinge_loss_param
        labels = read_labels(self, ops, (scores, bottoms[1]), 1, None)
        signs = where(labels.one_hot, -1.0, 1.0)
        margins = maximum(1 + signs * scores, 0)
        if param.norm == param.L1:
            losses, slopes = margins, where(margins > 0, signs, 0)
        else:
            losses, slopes = margins * margins, 2 * margins * signs
        return Forward([ops.sum(losses) / self.batch_size(scores)], slopes)

    def backward(self, ops: Program, context: BackwardContext[Expr]) -> Gradients:
        scores, slopes = context.bottoms[0], context.saved
        dx = slopes * (context.gradients[0] / self.batch_size(scores))
        return [ops.reshape(dx, scores.shape)]
