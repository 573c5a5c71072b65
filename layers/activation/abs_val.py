from ...backends.ir.expr import Expr, sign
from ..core.registry import register
from .base import Elementwise


@register("AbsVal")
class AbsVal(Elementwise):
    """|x|. Its slope at 0 is 0."""

    def value(self, x: Expr) -> Expr:
        return abs(x)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * sign(x)
