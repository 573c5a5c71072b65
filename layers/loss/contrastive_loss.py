from collections.abc import Sequence
from typing import NamedTuple

from ...backends.ir.expr import Expr, equal, maximum, sqrt, to_int, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, exactly
from ..core.registry import register
from .base import Loss

# Caffe adds this to the distance in the gradient, which would be infinite for an equal pair.
_MIN_DISTANCE = 1e-4


class _Saved(NamedTuple):
    difference: Expr
    slopes: Expr


@register("ContrastiveLoss")
class ContrastiveLoss(Loss):
    """Draws similar pairs together and pushes the others apart, from features a, b and a label.

    With d = |a - b|, a pair costs d^2 if its label is not 0, and otherwise max(margin - d, 0)^2,
    or max(margin - d^2, 0) with `legacy_version`. The sum is divided by twice the batch size.
    """

    bottom_count = exactly(3)
    settings = ("contrastive_loss_param",)
    rereads_bottoms = slice(0)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        (a, b, labels), param = bottoms, self.spec.contrastive_loss_param
        difference = self.as_rows(ops, a) - self.as_rows(ops, self.shaped_like(ops, b, a))
        if labels.size != a.shape[0]:
            message = f"{a.shape[0]} pairs need one label each, but the labels have shape"
            raise self.error(f"{message} {labels.shape}.")
        squares = ops.sum(difference * difference, 1)
        if param.legacy_version:
            costs = maximum(param.margin - squares, 0)
            slopes = where(costs > 0, -1.0, 0.0)
        else:
            shortfall = maximum(param.margin - sqrt(squares), 0)
            costs, slopes = shortfall * shortfall, -shortfall / (sqrt(squares) + _MIN_DISTANCE)
        differ = equal(to_int(ops.reshape(labels, squares.shape)), 0)
        loss = ops.sum(where(differ, costs, squares)) / (2 * self.batch_size(a))
        return Forward([loss], _Saved(difference, where(differ, slopes, 1)))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        (a, b, _), (difference, slopes) = context.bottoms, context.saved
        da = difference * ops.map(slopes * (context.gradients[0] / self.batch_size(a)))
        return [ops.reshape(da, a.shape), ops.reshape(-da, b.shape)]
