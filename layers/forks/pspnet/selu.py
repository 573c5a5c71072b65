"""The self-normalising layers of py-RFCN-priv, with which some PSPNets were trained."""

from collections.abc import Sequence

from ....backends.ir.expr import Expr, Shape, exp, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...activation.base import Elementwise
from ...common.dropout import checked_ratio, dropout_mask
from ...core.layer import BackwardContext, Forward, Gradients, Layer
from ...core.registry import register


@register("SeLu")
class SeLu(Elementwise):
    """`lambda` * x above zero, and `lambda` * `alpha` * (exp(x) - 1) elsewhere."""

    settings = ("selu_param",)

    @property
    def gain(self) -> float:
        return float(getattr(self.spec.selu_param, "lambda"))

    def value(self, x: Expr) -> Expr:
        return where(x > 0, x, (exp(x) - 1) * self.spec.selu_param.alpha) * self.gain

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * where(x > 0, self.gain, y + self.gain * self.spec.selu_param.alpha)


@register("SeLuDropout")
class SeLuDropout(Layer):
    """Alpha dropout. In TRAIN, each element becomes `alpha` with probability `dropout_ratio`.

    All are then scaled and shifted, so that a mean of 0 and a variance of 1 stay as they are.
    """

    settings = ("selu_dropout_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        if self.is_training:
            checked_ratio(self, "selu_dropout_param")

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor | None]:
        (x,), param = bottoms, self.spec.selu_dropout_param
        if not self.is_training:
            return Forward([x], None)
        ratio, alpha = param.dropout_ratio, param.alpha
        gain = ((1 - ratio) * (1 + ratio * alpha**2)) ** -0.5
        mask = dropout_mask(self, ops, x, ratio, gain)
        return Forward([(x - alpha) * mask + gain * alpha * (1 - ratio)], mask)

    def backward(self, ops: Program, context: BackwardContext[Tensor | None]) -> Gradients:
        (dy,), mask = context.gradients, context.saved
        return [dy if mask is None else dy * mask]
