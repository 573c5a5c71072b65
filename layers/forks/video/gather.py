from collections.abc import Sequence

from ....backends.ir.expr import Expr, Shape
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.layer import BackwardContext, Gradients, Layer, at_least
from ...core.registry import register


@register("Gather")
class Gather(Layer):
    """Passes each bottom on as a top.

    In TSN's Caffe it joins the batches of all processes for the layers after it. Here each rank
    runs those layers on its own batch, and the gradients are averaged.
    """

    bottom_count = top_count = at_least(1)

    def setup(self, shapes: Sequence[Shape]) -> None:
        if len(self.spec.top) != len(shapes):
            raise self.error("TSN's Gather needs one top for each bottom. It takes no indices.")

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return bottoms

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return context.gradients
