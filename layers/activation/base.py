"""The base of layers that apply one function to each element."""

from collections.abc import Sequence

from ...backends.ir.expr import Expr
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Gradients, Layer


class Elementwise(Layer):
    def value(self, x: Expr) -> Expr:
        raise NotImplementedError

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr | None:
        """Return dx. Prefer `y` to `x`: the next layer keeps `y`, so `x` can be fused away."""
        raise NotImplementedError

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return [self.value(bottoms[0])]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return [self.gradient(context.bottoms[0], context.tops[0], context.gradients[0])]
