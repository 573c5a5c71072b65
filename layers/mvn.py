from collections.abc import Sequence

from ..backends.expr import Expr, sqrt
from ..backends.program import Program
from ..backends.tensor import Tensor
from .layer import Flow, Gradients, Layer
from .moments import Part
from .registry import register


@register("MVN")
class MVN(Layer):
    """(x - mean) / (deviation + `eps`) for each channel of each sample. The top has 4 axes.

    `across_channels` takes the statistics of the whole sample, and `normalize_variance: false`
    only subtracts the mean. As in Caffe, the gradient takes `eps` to be negligible.
    """

    settings = ("mvn_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (x,), param = bottoms, self.spec.mvn_param
        if x.rank > 4:
            raise self.error(f"it takes up to 4 axes, but the bottom has shape {x.shape}.")
        x = ops.reshape(x, (*x.shape, 1, 1, 1, 1)[:4])
        self._part = Part.of(ops, x.shape, (1, 2, 3) if param.across_channels else (2, 3))
        centred = x - self._part.mean(ops, x)
        if not param.normalize_variance:
            return [centred]
        self._gain = ops.map(1 / (sqrt(self._part.variance(ops, centred)) + param.eps))
        return [centred * self._gain]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        (x,), (y,), (dy,) = flow.bottoms, flow.tops, flow.gradients
        if self.spec.mvn_param.normalize_variance:
            dx = self._part.standardised_gradient(ops, y, dy) * self._gain
        else:
            dx = dy - self._part.mean(ops, dy)
        return [ops.reshape(dx, x.shape)]
