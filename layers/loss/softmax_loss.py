from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

from ...backends.ir.expr import Expr, Operand, Shape, log, maximum, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, gather
from ..common.softmax import softmax, softmax_gradient
from ..core.layer import BackwardContext, Count, Forward, Gradients, Layer, exactly
from ..core.registry import register
from .labels import Labels, ignore_label, normaliser, read_labels

# The smallest normal float32. It caps the loss of one prediction at Caffe's well-known 87.3365.
_MIN_PROBABILITY = 2.0**-126


class _Saved(NamedTuple):
    labels: Labels
    probabilities: Tensor
    divisor: Expr | int


def cross_entropy(labels: Labels, probabilities: Tensor) -> Expr:
    return -log(maximum(labels.pick(probabilities), _MIN_PROBABILITY))


@register("SoftmaxWithLoss")
class SoftmaxWithLoss(Layer):
    """The cross-entropy of softmax(scores) and integer labels. A second top gets the softmax.

    Beyond Caffe, `class_weight` has a factor for each class, which scales the loss of every
    prediction with that label. The sum is divided as it is without weights. SegNet's
    `class_weighting` means the same, if `weight_by_label_freqs` is set. With `label_smoothing`,
    that share of each target is spread evenly over all the classes.
    """

    bottom_count = exactly(2)
    top_count = Count(1, 2)
    settings = ("softmax_param", "loss_param")
    is_loss = True
    rereads_bottoms = slice(1, None)

    def setup(self, shapes: Sequence[Shape]) -> None:
        given = self.spec.loss_param.class_weight
        if not all(0 <= weight < inf for weight in given):
            raise self.error("each class_weight must be finite and at least 0.", "loss_param")
        self._smoothing = self.spec.loss_param.label_smoothing
        if not 0 <= self._smoothing <= 1:
            message = f"label_smoothing is {self._smoothing:g}, but must lie between 0 and 1."
            raise self.error(message, "loss_param", "label_smoothing")
        self._class_weights = Tensor.dense((len(given),), persistent=True)
        self.backend.write(self._class_weights, list(given))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        (scores, given), param = bottoms, self.spec.loss_param
        labels = read_labels(
            self, ops, (scores, given), self.spec.softmax_param.axis, ignore_label(param)
        )
        probabilities = softmax(ops, scores, labels.axis)
        batch = prod(scores.shape[: labels.axis])
        divisor = normaliser(ops, param, labels.counted, batch, param.VALID)
        losses = cross_entropy(labels, probabilities)
        if self._smoothing:
            spread = ops.sum(-log(maximum(probabilities, _MIN_PROBABILITY)), labels.axis)
            losses = self._smoothed(losses, spread, labels)
        loss = ops.sum(where(labels.counted, self._weighted(losses, labels), 0)) / divisor
        tops = [loss, probabilities][: len(self.spec.top) or 1]
        return Forward(tops, _Saved(labels, probabilities, divisor))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        labels, probabilities, divisor = context.saved
        targets = self._smoothed(labels.one_hot, 1.0, labels) if self._smoothing else labels.one_hot
        errors = where(labels.counted, probabilities - targets, 0)
        dx = self._weighted(errors, labels) * (context.gradients[0] / divisor)
        for dy in context.gradients[1:]:
            dx = dx + softmax_gradient(ops, probabilities, dy, labels.axis)
        return [dx]

    def _smoothed(self, of_label: Expr, of_all: Operand, labels: Labels) -> Expr:
        share = self._smoothing / labels.scores_shape[labels.axis]
        return of_label * (1 - self._smoothing) + of_all * share

    def _weighted(self, value: Expr, labels: Labels) -> Expr:
        weights = self._class_weights
        if not weights.size:
            return value
        if weights.size != (classes := labels.scores_shape[labels.axis]):
            message = f"class_weight is given {weights.size} times, for {classes} classes."
            raise self.error(message, "loss_param")
        return value * gather(weights, labels.index, 0)
