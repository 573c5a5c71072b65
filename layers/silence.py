from collections.abc import Sequence

from ..backends.expr import Expr, zeros
from ..backends.program import Program
from ..backends.tensor import Tensor
from .layer import BackwardContext, Gradients, Layer, at_least, exactly
from .registry import register


@register("Silence")
class Silence(Layer):
    """Reads its bottoms and has no top, so that they are not outputs and stay out of the log."""

    bottom_count = at_least(1)
    top_count = exactly(0)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return []

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return [zeros(x.shape) for x in context.bottoms]
