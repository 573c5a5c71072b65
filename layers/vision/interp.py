from collections.abc import Sequence

from ...backends.ir.expr import Shape, maximum, to_real, zeros
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, positions_along
from ..core.layer import BackwardContext, Count, Forward, Gradients, Layer
from ..core.registry import register

_BLOCK = "interp_param"


@register("Interp")
class Interp(Layer):
    """The bilinear resize of DeepLab and PSPNet, in which the corners' centres stay in place.

    The top has the size of a second bottom, or `height` and `width`. Otherwise a side n becomes
    (n - 1) / `shrink_factor` * `zoom_factor` + 1. A negative `pad_beg` or `pad_end` crops first.
    """

    bottom_count = Count(1, 2)
    settings = (_BLOCK,)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[tuple[slice, ...]]:
        x, param = bottoms[0], self.spec.interp_param
        if param.HasField("use_blob_size") and param.use_blob_size != (len(bottoms) == 2):
            raise self.error("use_blob_size must be true with two bottoms, and only then.", _BLOCK)
        if any(bottom.rank != 4 for bottom in bottoms):
            raise self.error(f"it takes images, not {[bottom.shape for bottom in bottoms]}.")
        if max(param.pad_beg, param.pad_end) > 0 or any(
            size + param.pad_beg + param.pad_end < 1 for size in x.shape[2:]
        ):
            message = f"pad_beg and pad_end must not be above 0, nor cut all of {x.shape[2:]}."
            raise self.error(message, _BLOCK)
        window = (
            *[slice(None)] * 2,
            *(slice(-param.pad_beg, n + param.pad_end) for n in x.shape[2:]),
        )
        inside = x[window]
        sizes = bottoms[1].shape[2:] if bottoms[1:] else self._sizes(inside.shape[2:])
        self.checked_shape((*x.shape[:2], *sizes))
        blends = [self._blend(ops, *pair) for pair in zip(inside.shape[2:], sizes, strict=True)]
        return Forward([blended(ops, inside, blends)], window)

    def backward(self, ops: Program, context: BackwardContext[tuple[slice, ...]]) -> Gradients:
        (dy,), dx = context.gradients, ops.copy(zeros(context.bottoms[0].shape))
        window = context.saved
        pairs = zip(dx[window].shape[2:], dy.shape[2:], strict=True)
        ops.assign(
            dx[window], blended(ops, dy, [self._blend(ops, *pair).transpose() for pair in pairs])
        )
        return [dx]

    def _sizes(self, sizes: Shape) -> Shape:
        param = self.spec.interp_param
        if param.height and param.width:
            return param.height, param.width
        is_scaled = param.HasField("zoom_factor") or param.HasField("shrink_factor")
        if not (is_scaled and param.zoom_factor and param.shrink_factor):
            raise self.error("set height and width, or a factor above 0.", _BLOCK)
        return tuple((n - 1) // param.shrink_factor * param.zoom_factor + 1 for n in sizes)

    def _blend(self, ops: Program, old: int, new: int) -> Tensor:
        """Return an (old, new) matrix with the weight of each old pixel in each new one."""
        source, target = (to_real(positions_along((old, new), axis)) for axis in (0, 1))
        return ops.map(maximum(1 - abs(target * (old - 1) / max(new - 1, 1) - source), 0))


def blended(ops: Program, x: Tensor, blends: Sequence[Tensor]) -> Tensor:
    """Resize images by an (old, new) matrix for each of the two axes, with a matmul for each."""
    for blend in reversed(blends):
        rows = ops.reshape(ops.dense(x), (x.size // max(x.shape[3], 1), x.shape[3]))
        x = ops.reshape(ops.matmul(rows, blend), (*x.shape[:3], blend.shape[1])).transpose(
            0, 1, 3, 2
        )
    return x
