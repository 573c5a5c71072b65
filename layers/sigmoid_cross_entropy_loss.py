from collections.abc import Sequence

from ..backends.expr import Expr, equal, exp, log, to_int, where
from ..backends.program import Program
from ..backends.tensor import Tensor
from .labels import ignore_label, normaliser
from .layer import Flow, Gradients
from .loss import Loss
from .registry import register
from .sigmoid import sigmoid


@register("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(Loss):
    """The cross-entropy of sigmoid(scores) and targets from 0 to 1, one for each score.

    Unlike the other losses, it divides by the batch size unless `normalization` says otherwise.
    """

    settings = ("loss_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (x, given), param = bottoms, self.spec.loss_param
        self._targets = targets = self.shaped_like(ops, given, x)
        index, ignored = to_int(targets), ignore_label(param)
        self._counted = equal(index, index) if ignored is None else ~equal(index, ignored)
        self._divisor = normaliser(ops, param, self._counted, self.batch_size(x), param.BATCH_SIZE)
        # In this form no exponential overflows.
        losses = x * (where(x >= 0, 1, 0) - targets) + log(1 + exp(-abs(x)))
        return [ops.sum(where(self._counted, losses, 0)) / self._divisor]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        errors = where(self._counted, sigmoid(flow.bottoms[0]) - self._targets, 0)
        return [errors * (flow.gradients[0] / self._divisor)]
