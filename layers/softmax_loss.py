from collections.abc import Sequence
from math import inf, prod

from ..backends.expr import Expr, Shape, log, maximum, where
from ..backends.program import Program
from ..backends.tensor import Tensor, gather
from .labels import ignore_label, normaliser, read_labels
from .layer import Count, Flow, Gradients, Layer, exactly
from .registry import register
from .softmax import softmax, softmax_gradient

# The smallest normal float32. It caps the loss of one prediction at Caffe's well-known 87.3365.
_LEAST_PROBABILITY = 2.0**-126


@register("SoftmaxWithLoss")
class SoftmaxWithLoss(Layer):
    """The cross-entropy of softmax(scores) and integer labels. A second top gets the softmax.

    Beyond Caffe, `class_weight` has a factor for each class, which scales the loss of every
    prediction with that label. The sum is divided as it is without weights.
    """

    bottom_count = exactly(2)
    top_count = Count(1, 2)
    settings = ("softmax_param", "loss_param")
    is_loss = True

    def setup(self, shapes: Sequence[Shape]) -> None:
        given = self.spec.loss_param.class_weight
        if not all(0 <= weight < inf for weight in given):
            raise self.error("each class_weight must be finite and at least 0.", "loss_param")
        self._class_weights = Tensor.dense((len(given),), persistent=True)
        self.backend.write(self._class_weights, list(given))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (scores, given), param = bottoms, self.spec.loss_param
        self._labels = labels = read_labels(
            self, ops, (scores, given), self.spec.softmax_param.axis, ignore_label(param)
        )
        self._probabilities = softmax(ops, scores, labels.axis)
        batch = prod(scores.shape[: labels.axis])
        self._divisor = normaliser(ops, param, labels.counted, batch, param.VALID)
        losses = -log(maximum(labels.pick(self._probabilities), _LEAST_PROBABILITY))
        loss = ops.sum(where(labels.counted, self._weighted(losses), 0)) / self._divisor
        return [loss, self._probabilities][: len(self.spec.top) or 1]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        errors = where(self._labels.counted, self._probabilities - self._labels.one_hot, 0)
        dx = self._weighted(errors) * (flow.gradients[0] / self._divisor)
        for dy in flow.gradients[1:]:
            dx = dx + softmax_gradient(ops, self._probabilities, dy, self._labels.axis)
        return [dx]

    def _weighted(self, value: Expr) -> Expr:
        weights, labels = self._class_weights, self._labels
        if not weights.size:
            return value
        if weights.size != (classes := labels.scores_shape[labels.axis]):
            message = f"class_weight is given {weights.size} times, for {classes} classes."
            raise self.error(message, "loss_param")
        return value * gather(weights, labels.index, 0)
