"""Layers that lower the score of each sample's own class, so that training leaves a margin."""

from collections.abc import Sequence
from math import cos, pi
from typing import Any, NamedTuple

from ....backends.ir.expr import Expr, Shape, maximum, minimum, sqrt, where, zeros
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, gather
from ....protos import caffe_pb2 as pb
from ...common.inner_product import InnerProduct, Operands
from ...core.blob import Blob
from ...core.layer import BackwardContext, Count, Forward, Gradients, Layer, exactly
from ...core.registry import register
from ...loss.labels import Labels, read_labels

_TINY = 1e-30  # Keeps a vector of zeros from dividing by 0.


class _Margin(NamedTuple):
    labels: Labels
    share: Tensor  # 1 / (1 + lambda)
    length: Tensor  # of each sample's features
    cosine: Tensor  # of their angle with the weights of the sample's class


class _Saved(NamedTuple):
    operands: Operands
    margin: _Margin | None


@register("MarginInnerProduct")
class MarginInnerProduct(InnerProduct):
    """SphereFace's scores |x| cos(t), in which the angle t to a sample's own class is multiplied.

    The bottoms are features and labels. The weights are kept at length 1, as by InnerProduct's
    `normalize`. With m from 1 to 4 by `type`, and t in the k-th of m equal parts of [0, pi], let
    psi = (-1)^k cos(m t) - 2k. The label's score is |x| (psi + lambda cos(t)) / (1 + lambda).
    In pass n, lambda is max(`base` (1 + `gamma` (`iteration` + n))^-`power`, `lambda_min`), and a
    second top gets it. A resumed run continues the count, so do not change `iteration`.

    The backward pass is the fork's, which is not the exact gradient: that of the weights ignores
    the margin, and the two coefficients of the gradient of |x| psi are scaled to length 1.
    """

    bottom_count = exactly(2)
    top_count = Count(1, 2)
    settings = ("margin_inner_product_param",)
    weights_eps = _TINY

    def setup(self, shapes: Sequence[Shape]) -> None:
        super().setup(shapes)
        self._multiple = self.spec.margin_inner_product_param.type + 1
        self.state = [Blob((1,))]

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Any]:
        param, product = self.spec.margin_inner_product_param, super().forward(ops, bottoms)
        (top,), (rows, weights) = product.tops, product.saved
        iteration = _count_pass(ops, self.state[0]) + (param.iteration + 1)
        annealed = param.base * (1 + param.gamma * iteration) ** -param.power
        blend = ops.map(maximum(annealed, param.lambda_min))
        if self._multiple == 1:
            return Forward([top, blend][: len(self.spec.top)], _Saved(product.saved, None))

        scores = ops.reshape(top, (rows.shape[0], weights.shape[0]))
        labels = read_labels(self, ops, (scores, bottoms[1]), 1, None)
        length = ops.map(sqrt(ops.sum(rows * rows, 1) + _TINY))
        cosine, share = ops.map(labels.pick(scores) / length), ops.map(1 / (1 + blend))
        psi, _ = _psi(cosine, self._multiple)
        own = ops.map(length * (psi + blend * cosine) * share)
        y = ops.reshape(where(labels.one_hot, own, scores), top.shape)
        margin = _Margin(labels, share, length, cosine)
        return Forward([y, blend][: len(self.spec.top)], _Saved(product.saved, margin))

    def backward(self, ops: Program, context: BackwardContext[Any]) -> Gradients:
        operands, margin = context.saved
        plain = BackwardContext(context.bottoms, context.tops, context.gradients, operands)
        dx, dw, _ = super().backward(ops, plain)
        if margin is not None and dx is not None:
            dy = ops.reshape(context.gradients[0], margin.labels.scores_shape)
            dx = dx + ops.reshape(self._margin_gradient(ops, operands, margin, dy), dx.shape)
        return [dx, None, dw]

    def _margin_gradient(
        self, ops: Program, operands: Operands, margin: _Margin, dy: Tensor
    ) -> Expr:
        """Returns what the margin adds to the gradient that a plain product gives the features."""
        psi, along_weights = _psi(margin.cosine, self._multiple)
        along_x = (psi - margin.cosine * along_weights) / margin.length
        size = sqrt(along_weights * along_weights + along_x * along_x + _TINY)
        factor = margin.labels.pick(dy) * margin.share
        of_weights, of_x = ops.map(factor * (along_weights / size - 1)), factor * along_x / size
        own_weights = gather(operands.weights, margin.labels.index, 0)
        return of_weights * own_weights + ops.map(of_x) * operands.rows

    def _product_settings(self) -> pb.InnerProductParameter:
        param = self.spec.margin_inner_product_param
        return pb.InnerProductParameter(
            num_output=param.num_output,
            weight_filler=param.weight_filler,
            axis=param.axis,
            bias_term=False,
            normalize=True,
        )


@register("LabelSpecificAdd")
class LabelSpecificAdd(Layer):
    """AMSoftmax's margin: in TRAIN, adds `bias` to the score of each sample's own class.

    The bottoms are scores and labels. As in the fork, a score that is not above -`bias` stays as
    it is, and TEST changes nothing, whatever `transform_test` says. With `bias_base`, the bias
    after n passes is `bias_base` + (1 + `bias_gamma` (`iteration` + n))^`bias_power` - 1, held
    between `bias_min` and `bias_max`. A second top gets the bias.
    """

    bottom_count = exactly(2)
    top_count = Count(1, 2)
    settings = ("label_specific_add_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        if self.is_training and self.spec.label_specific_add_param.HasField("bias_base"):
            self.state = [Blob((1,))]

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        x, given = bottoms
        if not self.is_training:
            return [x, zeros((1,))][: len(self.spec.top)]
        labels, bias = read_labels(self, ops, (x, given), 1, None), ops.map(self._bias(ops))
        return [where(labels.one_hot & (x > -bias), x + bias, x), bias][: len(self.spec.top)]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return [context.gradients[0]]

    def _bias(self, ops: Program) -> Expr:
        param = self.spec.label_specific_add_param
        if not self.state:
            return zeros((1,)) + param.bias
        iteration = _count_pass(ops, self.state[0]) + param.iteration
        bias = (1 + param.bias_gamma * iteration) ** param.bias_power + (param.bias_base - 1)
        return minimum(maximum(bias, param.bias_min), param.bias_max)


def _count_pass(ops: Program, counter: Blob) -> Tensor:
    """Adds this pass to `counter`, and returns the number of earlier ones."""
    earlier = ops.copy(counter.data)
    ops.assign(counter.data, earlier + 1)
    return earlier


def _psi(cosine: Expr, multiple: int) -> tuple[Expr, Expr]:
    """Returns SphereFace's psi, and its derivative by the cosine."""
    square = cosine * cosine
    # Chebyshev's polynomials give cos(m t) from cos(t).
    value, slope = {
        2: (2 * square - 1, 4 * cosine),
        3: ((4 * square - 3) * cosine, 12 * square - 3),
        4: (8 * square * (square - 1) + 1, (32 * square - 16) * cosine),
    }[multiple]
    psi, derivative = value, slope
    for part in range(1, multiple):
        is_reached, sign = cosine < cos(part * pi / multiple), (-1) ** part
        psi = where(is_reached, sign * value - 2 * part, psi)
        derivative = where(is_reached, sign * slope, derivative)
    return psi, derivative
