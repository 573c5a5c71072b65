from collections.abc import Sequence
from math import prod

from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, gather
from ..core.broadcasts import aligned
from ..core.indices import read_indices
from ..core.layer import BackwardContext, Forward, Gradients, Layer, exactly
from ..core.registry import register


@register("BatchReindex")
class BatchReindex(Layer):
    """Selects samples of the first bottom by the indices in the second.

    A sample may be chosen any number of times. Indices get no gradient.
    """

    bottom_count = exactly(2)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor]:
        x, given = bottoms
        if given.rank != 1:
            message = f"the indices must have 1 axis, but have shape {given.shape}."
            raise self.error(f"{message} Flatten them with axis: 0.")
        batch = x.shape[self.axis(0, x.shape)]
        if batch == 0 and given.size:
            raise self.error(f"a bottom of shape {x.shape} has no samples to choose from.")
        index = ops.map(read_indices(self, ops, given, batch, f"a batch of {batch}"))
        if batch == 0:
            return Forward([x], index)
        return Forward([ops.like(gather(x, aligned(index, 0, x.rank), 0), x)], index)

    def backward(self, ops: Program, context: BackwardContext[Tensor]) -> Gradients:
        x, (dy,), index = context.bottoms[0], context.gradients, context.saved
        # A sample is added up in the order in which it lies in memory, which saves two copies.
        order = (0, *(axis for axis in dy.order if axis))
        samples = dy.transpose(*order)
        rows = ops.reshape(samples, (dy.shape[0], prod(dy.shape[1:])))
        sums = ops.scatter_add(rows, index, x.shape[0])
        dx = ops.reshape(sums, (x.shape[0], *samples.shape[1:]))
        return [dx.transpose(*map(order.index, range(x.rank)))]
