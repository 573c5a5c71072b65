from ...backends.ir.expr import Expr, to_real
from ..core.registry import register
from .base import Elementwise


@register("Threshold")
class Threshold(Elementwise):
    """1 where x is strictly above `threshold`, and 0 elsewhere. No gradient passes."""

    settings = ("threshold_param",)

    def value(self, x: Expr) -> Expr:
        return to_real(x > self.spec.threshold_param.threshold)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> None:
        return None
