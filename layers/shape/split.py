import operator
from collections.abc import Sequence

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.chunked_reduce import chunked_reduce
from ..core.layer import BackwardContext, Gradients, Layer, at_least
from ..core.registry import register


@register("Split")
class Split(Layer):
    """Passes its bottom to several layers and sums their gradients. Nets insert it themselves."""

    top_count = at_least(1)
    shares_bottom = True

    def setup(self, shapes: Sequence[Shape]) -> None:
        namers = self.context.record_namers
        if namer := namers.get(self.spec.bottom[0]):
            namers.update(dict.fromkeys(self.spec.top, namer))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return [bottoms[0]] * len(self.spec.top)

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        first, *rest = context.gradients
        return [chunked_reduce(ops, operator.add, first, rest)]
