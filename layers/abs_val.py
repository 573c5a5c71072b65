from ..backends.expr import Expr, sign
from .elementwise import Elementwise
from .registry import register


@register("AbsVal")
class AbsVal(Elementwise):
    """|x|. Its slope at 0 is 0."""

    def value(self, x: Expr) -> Expr:
        return abs(x)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * sign(x)
