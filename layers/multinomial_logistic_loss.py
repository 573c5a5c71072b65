from collections.abc import Sequence

from ..backends.expr import Expr, log, maximum, where
from ..backends.program import Program
from ..backends.tensor import Tensor
from .labels import read_labels
from .layer import Flow, Gradients
from .loss import LEAST_PROBABILITY, Loss
from .registry import register


@register("MultinomialLogisticLoss")
class MultinomialLogisticLoss(Loss):
    """The mean of -log(p[label]), from probabilities and one integer label for each sample.

    SoftmaxWithLoss does the same from scores, with a steadier gradient.
    """

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        rows = self.as_rows(ops, bottoms[0])
        self._labels = read_labels(self, ops, (rows, bottoms[1]), 1, None)
        self._chosen = ops.map(maximum(self._labels.pick(rows), LEAST_PROBABILITY))
        return [ops.sum(-log(self._chosen)) / self.batch_size(rows)]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        x = flow.bottoms[0]
        slopes = -flow.gradients[0] / self.batch_size(x) / self._chosen
        return [ops.reshape(where(self._labels.one_hot, slopes, 0), x.shape)]
