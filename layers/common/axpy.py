from collections.abc import Sequence

from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, Layer, exactly
from ..core.registry import register


@register("Axpy")
class Axpy(Layer):
    """SENet's a * x + y, where a has one value for each channel of each sample."""

    bottom_count = exactly(3)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor]:
        a, x, y = bottoms
        if (
            x.rank < 2
            or x.shape != y.shape
            or (a.shape[:2], a.size) != (x.shape[:2], x.shape[0] * x.shape[1])
        ):
            shapes = [bottom.shape for bottom in bottoms]
            raise self.error(f"it takes (N, C, 1, 1) and two of (N, C, H, W), not {shapes}.")
        scale = ops.reshape(a, (*x.shape[:2], *[1] * (x.rank - 2)))
        return Forward([x * scale + y], scale)

    def backward(self, ops: Program, context: BackwardContext[Tensor]) -> Gradients:
        (a, x, _), (dy,), scale = context.bottoms, context.gradients, context.saved
        return [ops.reshape(ops.sum(dy * x, range(2, x.rank)), a.shape), dy * scale, dy]
