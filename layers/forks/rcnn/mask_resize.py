from collections.abc import Sequence

import numpy as np

from ....backends.ir.expr import Expr, Shape, maximum, minimum, to_real, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, positions_along
from ...core.layer import BackwardContext, Gradients, Layer
from ...core.registry import register
from ...vision.interp import blended


@register("MaskResize")
class MaskResize(Layer):
    """The bilinear resize of MNC and SSTD, in which new pixel i reads position i * old / new.

    The top's sides are `output_height` and `output_width`, unless `factor_height` or `factor_width`
    scales the bottom's. A position more than half a pixel past the last pixel gives 0. The gradient
    is exact, whereas the forks' leaves terms out when the layer enlarges.
    """

    settings = ("mask_resize_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (x,), param = bottoms, self.spec.mask_resize_param
        if x.rank != 4:
            raise self.error(f"it takes images of (N, C, H, W), not {x.shape}.")
        height = self._side(x.shape[2], param.output_height, param.factor_height)
        width = self._side(x.shape[3], param.output_width, param.factor_width)
        shape = self.checked_shape((*x.shape[:2], height, width))
        return [blended(ops, x, _weights(ops, x.shape, shape))]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        (x,), (dy,) = context.bottoms, context.gradients
        return [blended(ops, dy, [each.transpose() for each in _weights(ops, x.shape, dy.shape)])]

    def _side(self, old: int, given: int, factor: float) -> int:
        # The fork multiplies in float32, in which 10 * 0.7 is 7 and not a little less.
        new = np.float32(old) * np.float32(factor) if factor > 0 else given
        if not 1 <= new < 2**31:
            message = f"a side of {old} would become {new:g}. Set output_height and output_width"
            raise self.error(f"{message}, or factors that leave a pixel.", *self.settings)
        return int(new)


def _weights(ops: Program, before: Shape, after: Shape) -> list[Tensor]:
    """Return, for rows and for columns, the weight of each old pixel in each new one."""
    matrices = []
    for old, new in zip(before[2:], after[2:], strict=True):
        source, target = (to_real(positions_along((old, new), axis)) for axis in (0, 1))
        weight = maximum(1 - abs(minimum(target * old / new, old - 1) - source), 0)
        matrices.append(ops.map(where(target < sampled_count(old, new), weight, 0)))
    return matrices


def sampled_count(old: int, new: int) -> int:
    """Return how many new pixels lie at most half a pixel past the last old one."""
    return (2 * old - 1) * new // (2 * old) + 1 if old else 0
