from collections.abc import Sequence

from ....backends.ir.expr import Expr, Shape, sign, sqrt
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.layer import BackwardContext, Count, Forward, Gradients, Layer
from ...core.registry import register

_BLOCK = "normalize_param"


@register("ChannelNormalize")
class ChannelNormalize(Layer):
    """The Normalize of NormFace and AMSoftmax: x divided by its L2 or L1 norm over channels.

    A Normalize layer with a `normalize_param` is read as this one. The tops have four axes, as in
    the fork. A second one gets the norms, and passes a gradient only with `bp_norm`. With
    `fix_gradient`, the gradient is not divided by the norm, as in the fork on a GPU.
    """

    top_count = Count(1, 2)
    settings = (_BLOCK,)
    eps = 1e-6

    def setup(self, shapes: Sequence[Shape]) -> None:
        kind = self.spec.normalize_param.normalize_type
        if kind not in ("L1", "L2"):
            message = f'normalize_type is "{kind}", but must be "L1" or "L2".'
            raise self.error(message, _BLOCK, "normalize_type")
        self.is_l2 = kind == "L2"

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor]:
        (given,) = bottoms
        if not 2 <= given.rank <= 4:
            raise self.error(f"the bottom needs 2 to 4 axes, but has shape {given.shape}.")
        x = ops.reshape(given, (*given.shape, 1, 1)[:4])
        total = ops.sum(x * x if self.is_l2 else abs(x), 1) + self.eps
        norm = ops.map(sqrt(total) if self.is_l2 else total)
        return Forward([x / norm, norm][: len(self.spec.top)], norm)

    def backward(self, ops: Program, context: BackwardContext[Tensor]) -> Gradients:
        y, (dy, *norm_gradients), param = (
            context.tops[0],
            context.gradients,
            self.spec.normalize_param,
        )
        norm_slope: Expr = y if self.is_l2 else sign(y)
        dx = dy - norm_slope * ops.sum(dy * y, 1)
        if not param.fix_gradient:
            dx = dx / context.saved
        if param.bp_norm and norm_gradients:
            dx = dx + norm_gradients[0] * norm_slope
        return [ops.reshape(dx, context.bottoms[0].shape)]
