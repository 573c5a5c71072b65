from collections.abc import Sequence
from math import prod

from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.layer import BackwardContext, Forward, Gradients, Layer, exactly
from ...core.registry import register


@register("ChannelScale")
class ChannelScale(Layer):
    """Multiplies all channels at each position by that position's value in the second bottom.

    AMSoftmax uses it to give back the norms that ChannelNormalize took out.
    """

    bottom_count = exactly(2)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor]:
        x, given = bottoms
        shape = (*x.shape[:1], 1, *x.shape[2:])
        if x.rank < 2 or (given.shape[:1], given.size) != (shape[:1], prod(shape)):
            message = f"a bottom of shape {x.shape} needs one factor for each position"
            raise self.error(f"{message}, not {given.shape}.")
        factors = ops.reshape(given, shape)
        return Forward([x * factors], factors)

    def backward(self, ops: Program, context: BackwardContext[Tensor]) -> Gradients:
        (x, given), (dy,) = context.bottoms, context.gradients
        return [dy * context.saved, ops.reshape(ops.sum(dy * x, 1), given.shape)]
