from ....backends.ir.expr import Expr, exp, minimum
from ...activation.base import Elementwise
from ...activation.sigmoid import sigmoid
from ...core.registry import register

_SATURATION = 20.0  # Above this, the gate is 1 even in float64.


@register("Mish")
class Mish(Elementwise):
    """YOLOv4's activation, x * tanh(log(1 + exp(x)))."""

    def value(self, x: Expr) -> Expr:
        return x * _gate(x)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        gate = _gate(x)
        return dy * (gate + x * sigmoid(x) * (1 - gate * gate))


def _gate(x: Expr) -> Expr:
    """Returns tanh(log(1 + exp(x))), in a form that needs only one exponential."""
    power = exp(minimum(x, _SATURATION))
    numerator = power * (power + 2)
    return numerator / (numerator + 2)
