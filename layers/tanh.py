from ..backends.expr import Expr, tanh
from .elementwise import Elementwise
from .registry import register


@register("TanH")
class TanH(Elementwise):
    """The hyperbolic tangent."""

    settings = ("tanh_param",)

    def value(self, x: Expr) -> Expr:
        return tanh(x)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * (1 - y * y)
