from collections.abc import Sequence
from functools import reduce

from ...backends.ir.expr import Expr, equal, maximum, minimum, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import Count, Layer
from ..core.registry import register
from .steps import Steps

_BLOCK = "hydra_pooling_param"
_MAX_RIVALS = 64


@register("HydraPooling")
class HydraPooling(Layer):
    """How often each channel has the largest or the smallest value of its group. Not in Caffe.

    The bottom is (N, C, T), and a second bottom may be a [mask](#mask). Its channels form G groups
    of `group_size`, which is at most 64, and channel c is in group c mod G. The top is (N, 2, C),
    with two means over the steps, as in Hydra. The first takes a channel's value where that is
    the largest of its group and above 0. The second takes 1 where it is the smallest and below
    -`margin`, so that rounding errors in a flat stretch do not count. Equal channels all count.
    No gradient passes.
    """

    bottom_count = Count(1, 2)
    settings = (_BLOCK,)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        param, steps = self.spec.hydra_pooling_param, Steps.of(self, ops, bottoms, 0)
        (batch, _, length, channels), size = steps.x.shape, param.group_size
        if not 0 < size <= _MAX_RIVALS or channels % size:
            raise self.error(
                f"group_size must be from 1 to {_MAX_RIVALS} and divide the {channels} channels, "
                f"but is {size}.",
                _BLOCK,
            )
        if not param.margin >= 0:
            raise self.error(f"the margin must be at least 0, but is {param.margin}.", _BLOCK)
        x = ops.reshape(steps.x, (batch, length, size, channels // size)).transpose(0, 2, 1, 3)
        rivals: list[Expr] = [x[:, n : n + 1] for n in range(size)]
        largest, smallest = ops.map_all(
            [maximum(reduce(maximum, rivals), 0), minimum(reduce(minimum, rivals), -param.margin)]
        )
        wins = ops.sum(where(equal(x, largest), x, 0), 2)
        losses = ops.sum(equal(x, smallest) & (x < -param.margin), 2)
        top = ops.empty((batch, 2, size, 1, channels // size))
        ops.assign_all([(top[:, 0], wins / steps.count), (top[:, 1], losses / steps.count)])
        return [ops.reshape(top, (batch, 2, channels))]
