from collections.abc import Sequence

from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register


@register("Permute")
class Permute(Layer):
    """Reorders the axes. Those that `order` leaves out come last, as in the SSD fork."""

    settings = ("permute_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[list[int]]:
        (x,), given = bottoms, list(self.spec.permute_param.order)
        if len(set(given)) < len(given) or any(axis >= x.rank for axis in given):
            message = f"the order {given} must name axes of a bottom of shape {x.shape}, each once."
            raise self.error(message, "permute_param")
        order = given + [axis for axis in range(x.rank) if axis not in given]
        return Forward([x.transpose(*order)], order)

    def backward(self, ops: Program, context: BackwardContext[list[int]]) -> Gradients:
        (x,), (dy,), order = context.bottoms, context.gradients, context.saved
        dx = dy.transpose(*map(order.index, range(x.rank)))
        return [ops.dense(dx, x.order)]
