from ...backends.ir.expr import Expr, exp, where
from ...backends.ir.program import Program
from ..core.layer import BackwardContext, Gradients
from ..core.registry import register
from .base import Elementwise


@register("ELU")
class ELU(Elementwise):
    """x above zero, and `alpha` * (exp(x) - 1) elsewhere."""

    settings = ("elu_param",)
    rereads_tops = True

    def value(self, x: Expr) -> Expr:
        return where(x > 0, x, (exp(x) - 1) * self.spec.elu_param.alpha)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        alpha = self.spec.elu_param.alpha
        return where((x if alpha < 0 else y) > 0, dy, dy * (y + alpha))

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        if not context.is_edited or self.is_in_place:
            return super().backward(ops, context)
        # The top no longer tells the sign of the bottom.
        (x,), (y,), (dy,) = context.bottoms, context.tops, context.gradients
        return [where(x > 0, dy, dy * (y + self.spec.elu_param.alpha))]
