from collections.abc import Sequence

from ...backends.ir.expr import Expr, zeros
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Gradients, Layer, at_least, exactly
from ..core.registry import register


@register("Silence")
class Silence(Layer):
    """Reads its bottoms and has no top, so that they are not outputs and stay out of the log."""

    bottom_count = at_least(1)
    top_count = exactly(0)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return []

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return [zeros(x.shape) for x in context.bottoms]
