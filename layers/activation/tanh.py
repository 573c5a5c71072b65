from ...backends.ir.expr import Expr, tanh
from ..core.registry import register
from .base import Elementwise


@register("TanH")
class TanH(Elementwise):
    """The hyperbolic tangent."""

    settings = ("tanh_param",)
    rereads_bottoms = slice(0)
    rereads_tops = True

    def value(self, x: Expr) -> Expr:
        return tanh(x)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * (1 - y * y)
