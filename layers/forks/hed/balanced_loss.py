from collections.abc import Sequence
from typing import NamedTuple

from ....backends.ir.expr import Expr, equal, maximum, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...activation.sigmoid import sigmoid
from ...core.layer import BackwardContext, Forward, Gradients
from ...core.registry import register
from ...loss.base import Loss
from ...loss.sigmoid_cross_entropy_loss import sigmoid_cross_entropy


class _Saved(NamedTuple):
    targets: Tensor
    positive_weight: Tensor
    negative_weight: Tensor

    def weights(self, otherwise: float) -> Expr:
        others = where(equal(self.targets, 0), self.negative_weight, otherwise)
        return where(equal(self.targets, 1), self.positive_weight, others)


@register("BalancedSigmoidLoss")
class BalancedSigmoidLoss(Loss):
    """The class-balanced cross-entropy that HED and RCF call SigmoidCrossEntropyLoss.

    Within each sample, a target of 1 is weighted by the share of zeros among the zeros and ones,
    and a target of 0 by the share of ones, times `negative_weight`. The sum is divided by the
    batch size. Other targets add nothing to it. With `soft_target_gradient` they still get their
    unweighted gradient, as in HED.
    """

    settings = ("balanced_loss_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        x, given = bottoms
        targets, samples = self.shaped_like(ops, given, x), self.batch_size(x)
        ones, zeros = (ops.sum(equal(targets, n), range(1, x.rank)) for n in (1, 0))
        both, factor = maximum(ones + zeros, 1), self.spec.balanced_loss_param.negative_weight
        saved = _Saved(targets, ops.map(zeros / both), ops.map(ones / both * factor))
        return Forward(
            [ops.sum(sigmoid_cross_entropy(x, targets) * saved.weights(0)) / samples], saved
        )

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        x, saved = context.bottoms[0], context.saved
        weights = saved.weights(float(self.spec.balanced_loss_param.soft_target_gradient))
        errors = (sigmoid(x) - saved.targets) * weights
        return [errors * (context.gradients[0] / self.batch_size(x))]
