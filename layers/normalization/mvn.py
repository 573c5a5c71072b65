from collections.abc import Sequence
from typing import NamedTuple

from ...backends.ir.expr import sqrt
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register
from .moments import MaskedAxes


class _Saved(NamedTuple):
    part: MaskedAxes
    gain: Tensor | None  # 1 / (deviation + eps), with normalize_variance


@register("MVN")
class MVN(Layer):
    """(x - mean) / (deviation + `eps`) for each channel of each sample. The top has 4 axes.

    `across_channels` takes the statistics of the whole sample, and `normalize_variance: false`
    only subtracts the mean. As in Caffe, the gradient takes `eps` to be negligible.
    """

    settings = ("mvn_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        (x,), param = bottoms, self.spec.mvn_param
        if x.rank > 4:
            raise self.error(f"it takes up to 4 axes, but the bottom has shape {x.shape}.")
        x = ops.reshape(x, (*x.shape, 1, 1, 1, 1)[:4])
        part = MaskedAxes.of(ops, x.shape, (1, 2, 3) if param.across_channels else (2, 3))
        centred = x - part.mean(ops, x)
        if not param.normalize_variance:
            return Forward([centred], _Saved(part, None))
        gain = ops.map(1 / (sqrt(part.variance(ops, centred)) + param.eps))
        return Forward([centred * gain], _Saved(part, gain))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        (x,), (y,), (dy,) = context.bottoms, context.tops, context.gradients
        part, gain = context.saved
        if gain is not None:
            dx = part.standardised_gradient(ops, y, dy) * gain
        else:
            dx = dy - part.mean(ops, dy)
        return [ops.reshape(dx, x.shape)]
