"""The logistic function, and the activations that are made of it."""

from ...backends.ir.expr import Expr, exp, log, maximum
from ..core.registry import register
from .base import Elementwise


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + log(1 + exp(-abs(x)))


@register("Sigmoid")
class Sigmoid(Elementwise):
    """1 / (1 + exp(-x))."""

    settings = ("sigmoid_param",)
    rereads_bottoms = slice(0)
    rereads_tops = True

    def value(self, x: Expr) -> Expr:
        return sigmoid(x)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * y * (1 - y)


@register("Swish")
class Swish(Elementwise):
    """x * sigmoid(`beta` * x)."""

    settings = ("swish_param",)

    def value(self, x: Expr) -> Expr:
        return x * sigmoid(x * self.spec.swish_param.beta)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        z = x * self.spec.swish_param.beta
        gate = sigmoid(z)
        return dy * gate * (1 + z * (1 - gate))


@register("BNLL")
class BNLL(Elementwise):
    """log(1 + exp(x)), also known as softplus. It does not overflow."""

    def value(self, x: Expr) -> Expr:
        return softplus(x)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * sigmoid(x)
