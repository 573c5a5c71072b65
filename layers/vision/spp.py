from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod

from ...backends.ir.expr import Shape, total
from ...backends.ir.geometry import Window
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register
from .pooling_methods import Pooled, pool, pooling_window, spatial_sizes

_BLOCK = "spp_param"


@register("SPP")
class SpatialPyramidPooling(Layer):
    """Pools an image of any size into 1, 2, 4, ... bins on each axis, for `pyramid_height` levels.

    The top is (batch, channels * all bins), level after level. With one level it keeps the
    bottom's axes: (batch, channels, 1, 1).
    """

    settings = (_BLOCK,)
    rereads_bottoms = slice(0)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = self.spec.spp_param
        if self._param.pyramid_height == 0:
            raise self.error(f"set pyramid_height in {_BLOCK}.", _BLOCK)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[list[Pooled]]:
        sizes, height = spatial_sizes(self, bottoms[0].shape), self._param.pyramid_height
        x, key = ops.channels_last(bottoms[0]), self.random_key
        levels = []
        for level in range(height):
            window = self.window_for(sizes, 2**level)
            own_key = replace(key, counter=key.counter * height + level)
            levels.append(pool(self, ops, x, self._param.pool, window, own_key))
        if height == 1:
            return Forward([levels[0].y], levels)
        y = Tensor.dense((x.shape[0], sum(prod(level.y.shape[1:]) for level in levels)))
        for part, pooled in zip(self._parts(ops, y, levels), levels, strict=True):
            ops.assign(part, pooled.y)
        return Forward([y], levels)

    def backward(self, ops: Program, context: BackwardContext[list[Pooled]]) -> Gradients:
        (dy,), levels = context.gradients, context.saved
        parts = [dy] if len(levels) == 1 else self._parts(ops, ops.dense(dy), levels)
        pairs = zip(levels, parts, strict=True)
        return [total(level.gradient(ops, part) for level, part in pairs)]

    def _parts(self, ops: Program, rows: Tensor, levels: Sequence[Pooled]) -> list[Tensor]:
        """Return each level's columns of the row-major `rows`, as a view in that level's shape."""
        parts, start = [], 0
        for level in levels:
            width = prod(level.y.shape[1:])
            parts.append(ops.reshape(rows.narrow(1, start, width), level.y.shape))
            start += width
        return parts

    def window_for(self, sizes: Shape, bins: int) -> Window:
        kernel = tuple(ceil(size / bins) for size in sizes)
        pad = tuple((k * bins - size + 1) // 2 for k, size in zip(kernel, sizes, strict=True))
        if any(p >= k for p, k in zip(pad, kernel, strict=True)):
            raise self.error(
                f"an input of {sizes} cannot be cut into {bins} bins on each axis without an "
                "empty one. Use a larger input or a smaller pyramid_height.",
                _BLOCK,
                "pyramid_height",
            )
        return pooling_window(self, sizes, kernel, kernel, pad)
