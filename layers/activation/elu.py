from ...backends.ir.expr import Expr, exp, where
from ..core.registry import register
from .base import Elementwise


@register("ELU")
class ELU(Elementwise):
    """x above zero, and `alpha` * (exp(x) - 1) elsewhere."""

    settings = ("elu_param",)

    def value(self, x: Expr) -> Expr:
        return where(x > 0, x, (exp(x) - 1) * self.spec.elu_param.alpha)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        alpha = self.spec.elu_param.alpha
        return where((x if alpha < 0 else y) > 0, dy, dy * (y + alpha))
