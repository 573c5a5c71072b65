"""Masks, which mark the part of each padded sample that is not padding."""

from collections.abc import Sequence

from ...backends.ir.expr import Expr, equal, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, Layer, exactly
from ..core.registry import register
from .moments import MaskedAxes


@register("Mask")
class Mask(Layer):
    """Zeroes its first bottom wherever the second, a mask, is 0. Not in Caffe.

    For a bottom of (N, C, T, ...) the mask is (N, T), or has more of the spatial axes. It may also
    have a channel axis of size 1. Pad samples of unequal length at their end, put a Mask before
    each convolution, and give the mask to BatchNorm and to global AVE Pooling too. The padding
    then changes no result.
    """

    bottom_count = exactly(2)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Expr]:
        kept = is_real(self, *bottoms)
        return Forward([where(kept, bottoms[0], 0)], kept)

    def backward(self, ops: Program, context: BackwardContext[Expr]) -> Gradients:
        return [where(context.saved, context.gradients[0], 0)]


def is_real(layer: Layer, x: Tensor, mask: Tensor) -> Expr:
    """Return where `mask` is not 0, with the rank of `x` and size 1 on the missing axes."""
    shapes = [(*x.shape[:1], 1, *x.shape[2:end]) for end in range(3, x.rank + 1)]
    spread = mask if mask.shape in shapes or mask.rank < 2 else mask[:, None]
    if spread.shape not in shapes:
        raise layer.error(
            f"a mask of shape {mask.shape} does not fit a bottom of shape {x.shape}. "
            "For (N, C, T, ...), give (N, T)."
        )
    return ~equal(spread[(*[slice(None)] * spread.rank, *[None] * (x.rank - spread.rank))], 0)


def real_part(
    layer: Layer, ops: Program, bottoms: Sequence[Tensor], axes: Sequence[int]
) -> MaskedAxes:
    """Return `axes` of the first bottom, masked by the second bottom if there is one."""
    x = bottoms[0]
    return MaskedAxes.of(ops, x.shape, axes, is_real(layer, x, bottoms[1]) if bottoms[1:] else None)
