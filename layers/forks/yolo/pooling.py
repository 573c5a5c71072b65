from collections.abc import Sequence

from ....backends.ir.geometry import Window
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.layer import BackwardContext, Forward, Gradients, Layer
from ...core.registry import register


@register("DarknetPooling")
class DarknetPooling(Layer):
    """Tiny YOLO's 2 x 2 maximum with stride 1, whose last windows overhang, so the size is kept."""

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor]:
        (x,) = bottoms
        if x.rank != 4 or 0 in x.shape[2:]:
            raise self.error(f"it takes images of (N, C, H, W), not {x.shape}.")
        y, places = ops.max_pool(x, _window(x))
        return Forward([y], places)

    def backward(self, ops: Program, context: BackwardContext[Tensor]) -> Gradients:
        (dy,) = context.gradients
        return [ops.pool_gradient(dy, _window(dy), context.saved)]


def _window(x: Tensor) -> Window:
    return Window(x.shape[2:], x.shape[2:], (2, 2), (1, 1), (0, 0), (1, 1))
