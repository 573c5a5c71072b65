from collections.abc import Sequence
from typing import NamedTuple

from ...backends.ir.expr import log, maximum, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients
from ..core.registry import register
from .base import MIN_PROBABILITY, Loss
from .labels import Labels, read_labels


class _Saved(NamedTuple):
    labels: Labels
    chosen: Tensor  # the probability of each label


@register("MultinomialLogisticLoss")
class MultinomialLogisticLoss(Loss):
    """The mean of -log(p[label]), from probabilities and one integer label for each sample.

    SoftmaxWithLoss does the same from scores, with a more stable gradient.
    """

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        rows = self.as_rows(ops, bottoms[0])
        labels = read_labels(self, ops, (rows, bottoms[1]), 1, None)
        chosen = ops.map(maximum(labels.pick(rows), MIN_PROBABILITY))
        return Forward([ops.sum(-log(chosen)) / self.batch_size(rows)], _Saved(labels, chosen))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        x, (labels, chosen) = context.bottoms[0], context.saved
        slopes = -context.gradients[0] / self.batch_size(x) / chosen
        return [ops.reshape(where(labels.one_hot, slopes, 0), x.shape)]
