from collections.abc import Sequence

from ...backends.ir.expr import Expr, sign, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Count, Forward, Gradients
from ..core.registry import register
from .base import Loss


def smooth_l1(d: Expr, s: float) -> tuple[Expr, Expr]:
    """Returns the loss of each difference `d`, and its derivative. `s` is sigma squared."""
    is_small = abs(d) < 1 / s
    return where(is_small, d * d * (s / 2), abs(d) - 0.5 / s), where(is_small, d * s, sign(d))


@register("SmoothL1Loss")
class SmoothL1Loss(Loss):
    """Fast R-CNN's loss: the sum of f(a - b), divided by the batch size.

    With s = `sigma` squared, f(d) is s d d / 2 for |d| below 1 / s, and |d| - 1 / 2s elsewhere. A
    third bottom multiplies d, and a fourth multiplies f.
    """

    bottom_count = Count(2, 4)
    settings = ("smooth_l1_loss_param",)
    rereads_bottoms = slice(0)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Expr]:
        a, s = bottoms[0], self.spec.smooth_l1_loss_param.sigma**2
        if not s > 0:
            raise self.error("sigma must not be 0.", *self.settings)
        b, *weights = (self.shaped_like(ops, other, a) for other in bottoms[1:])
        inside, outside, *_ = *weights, 1, 1
        losses, slope = smooth_l1((a - b) * inside, s)
        return Forward([ops.sum(losses * outside) / self.batch_size(a)], slope * inside * outside)

    def backward(self, ops: Program, context: BackwardContext[Expr]) -> Gradients:
        (a, b), slope = context.bottoms[:2], context.saved
        da = slope * (context.gradients[0] / self.batch_size(a))
        return [da, ops.reshape(-da, b.shape)]
