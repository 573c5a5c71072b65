from collections.abc import Sequence

from ...backends.ir.expr import Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register

_BLOCK = "tile_param"


@register("Tile")
class Tile(Layer):
    """`tiles` copies of the bottom, one after another along `axis`."""

    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._tiles = self.spec.tile_param.tiles
        if self._tiles < 1:
            raise self.error(f"set tiles in {_BLOCK} to at least 1.", _BLOCK, "tiles")

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[int]:
        (x,) = bottoms
        axis = self.axis(self.spec.tile_param.axis, x.shape)
        shape = (*x.shape[:axis], self._tiles * x.shape[axis], *x.shape[axis + 1 :])
        y = ops.empty(self.checked_shape(shape), bottoms)
        ops.assign(self._copies(y, x, axis), x)
        return Forward([y], axis)

    def backward(self, ops: Program, context: BackwardContext[int]) -> Gradients:
        (x,), (dy,), axis = context.bottoms, context.gradients, context.saved
        return [ops.sum(self._copies(dy, x, axis), 0)[0]]

    def _copies(self, whole: Tensor, x: Tensor, axis: int) -> Tensor:
        """View `whole` as (tiles, *x.shape)."""
        step = whole.strides[axis] * x.shape[axis]
        return whole.view((self._tiles, *x.shape), (step, *whole.strides))
