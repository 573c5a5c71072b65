from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ...backends.ir.expr import Expr, Shape, log, maximum, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, gather, positions_along
from ...errors import CupressoError
from ...formats.models.blobs import read_array
from ..common.softmax import softmax, softmax_gradient
from ..core.layer import BackwardContext, Count, Forward, Gradients
from ..core.registry import register
from .base import MIN_PROBABILITY, Loss
from .labels import Labels, ignore_label, normaliser, read_labels

_BLOCK = "infogain_loss_param"


class _Saved(NamedTuple):
    labels: Labels
    gains: Expr  # the row of H for each label
    probabilities: Tensor
    divisor: Expr | int


@register("InfogainLoss")
class InfogainLoss(Loss):
    """The sum over classes k of -H[label, k] * log(softmax(scores)[k]), for integer labels.

    H is (classes, classes), and comes as a third bottom or from the binaryproto file `source`. The
    identity gives SoftmaxWithLoss. A second top gets the softmax.
    """

    bottom_count = Count(2, 3)
    top_count = Count(1, 2)
    settings = (_BLOCK, "loss_param")
    rereads_bottoms = slice(1, None)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.infogain_loss_param
        if len(shapes) == 3:
            if param.HasField("source"):
                self.warn("source has no effect, since the third bottom is H.", _BLOCK, "source")
            return
        if not param.HasField("source"):
            raise self.error(f"give the matrix H as a third bottom, or as source in {_BLOCK}.")
        try:
            matrix = read_array(param.source, "an infogain matrix (.binaryproto)")
        except CupressoError as error:
            raise self.error(str(error), _BLOCK, "source") from error
        self._stored = Tensor.dense(matrix.shape, persistent=True)
        self.backend.write(self._stored, matrix)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        (scores, given, *third), param = bottoms, self.spec.loss_param
        labels = read_labels(
            self, ops, (scores, given), self.spec.infogain_loss_param.axis, ignore_label(param)
        )
        matrix, classes = third[0] if third else self._stored, scores.shape[labels.axis]
        if matrix.size != classes**2:
            raise self.error(
                f"{classes} classes need a matrix H of {classes} by {classes}, "
                f"but it has shape {matrix.shape}."
            )
        flat = ops.reshape(matrix, (matrix.size,))
        entries = labels.index * classes + positions_along(scores.shape, labels.axis)
        gains = gather(flat, entries, 0)
        probabilities = softmax(ops, scores, labels.axis)
        batch = prod(scores.shape[: labels.axis])
        divisor = normaliser(ops, param, labels.counted, batch, param.VALID)
        losses = -gains * log(maximum(probabilities, MIN_PROBABILITY))
        loss = ops.sum(where(labels.counted, losses, 0)) / divisor
        tops = [loss, probabilities][: len(self.spec.top) or 1]
        return Forward(tops, _Saved(labels, gains, probabilities, divisor))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        labels, gains, probabilities, divisor = context.saved
        errors = probabilities * ops.sum(gains, labels.axis) - gains
        dx = where(labels.counted, errors, 0) * (context.gradients[0] / divisor)
        for dy in context.gradients[1:]:
            dx = dx + softmax_gradient(ops, probabilities, dy, labels.axis)
        return [dx]
