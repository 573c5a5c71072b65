from collections.abc import Sequence

from ....backends.ir.expr import Expr
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.layer import BackwardContext, Gradients, Layer
from ...core.registry import register


@register("Flip")
class Flip(Layer):
    """Mirrors images from left to right (`flip_width`), from top to bottom, or both."""

    settings = ("flip_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (x,) = bottoms
        if x.rank != 4:
            raise self.error(f"it takes images of (N, C, H, W), not {x.shape}.")
        return [self._flipped(ops, x)]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return [self._flipped(ops, context.gradients[0])]

    def _flipped(self, ops: Program, x: Tensor) -> Tensor:
        param = self.spec.flip_param
        down, across = (-1 if flag else 1 for flag in (param.flip_height, param.flip_width))
        return ops.like(x[:, :, ::down, ::across], x)
