from collections.abc import Sequence
from typing import NamedTuple

from ...backends.ir.expr import Expr, equal, exp, log, to_int, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..activation.sigmoid import sigmoid
from ..core.layer import BackwardContext, Forward, Gradients
from ..core.registry import register
from .base import Loss
from .labels import ignore_label, normaliser


def sigmoid_cross_entropy(x: Expr, targets: Expr) -> Expr:
    """Return the loss of each score, in a form in which no exponential overflows."""
    return x * (where(x >= 0, 1, 0) - targets) + log(1 + exp(-abs(x)))


class _Saved(NamedTuple):
    targets: Tensor
    counted: Expr  # not equal to ignore_label
    divisor: Expr | int


@register("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(Loss):
    """The cross-entropy of sigmoid(scores) and targets from 0 to 1, one for each score.

    Unlike the other losses, it divides by the batch size unless `normalization` says otherwise.
    In a net of [HED or RCF](forks.md#edge-detection) it is read as a BalancedSigmoidLoss.
    """

    settings = ("loss_param",)
    rereads_bottoms = slice(1, None)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        (x, given), param = bottoms, self.spec.loss_param
        targets = self.shaped_like(ops, given, x)
        index, ignored = to_int(targets), ignore_label(param)
        counted = equal(index, index) if ignored is None else ~equal(index, ignored)
        divisor = normaliser(ops, param, counted, self.batch_size(x), param.BATCH_SIZE)
        loss = ops.sum(where(counted, sigmoid_cross_entropy(x, targets), 0)) / divisor
        return Forward([loss], _Saved(targets, counted, divisor))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        targets, counted, divisor = context.saved
        errors = where(counted, sigmoid(context.bottoms[0]) - targets, 0)
        return [errors * (context.gradients[0] / divisor)]
