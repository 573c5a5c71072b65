from collections.abc import Sequence

from ...backends.ir.expr import Expr, Shape, total
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..activation.power import raised
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register

_BLOCK = "lrn_param"
# A longer window is a reduction, whose kernel does not grow with it.
_MAX_UNROLLED = 9


@register("LRN")
class LRN(Layer):
    """x / (`k` + `alpha` * the mean of x * x nearby) ** `beta`, for a bottom with 4 axes.

    The mean is over `local_size` channels, or with WITHIN_CHANNEL over a square of that side, and
    then k is 1. What lies past an edge counts as 0.
    """

    settings = (_BLOCK,)
    rereads_tops = True

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.lrn_param
        if param.local_size % 2 == 0:
            message = f"local_size is {param.local_size}, but must be odd."
            raise self.error(message, _BLOCK, "local_size")
        is_across = param.norm_region == param.ACROSS_CHANNELS
        if not is_across and param.k != 1:
            self.warn("k has no effect with WITHIN_CHANNEL, which uses 1.", _BLOCK, "k")
        self._axes: Shape = (1,) if is_across else (2, 3)
        self._k = param.k if is_across else 1.0
        self._weight: float = param.alpha / param.local_size ** len(self._axes)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor]:
        (x,) = bottoms
        if x.rank != 4:
            raise self.error(f"it takes a bottom with 4 axes, not one of shape {x.shape}.")
        energy = ops.map(self._nearby(ops, x * x, x) * self._weight + self._k)
        return Forward([x * raised(energy, -self._param.beta)], energy)

    def backward(self, ops: Program, context: BackwardContext[Tensor]) -> Gradients:
        (x,), (y,), (dy,) = context.bottoms, context.tops, context.gradients
        energy, beta = context.saved, self._param.beta
        pull = self._nearby(ops, dy * y / energy, x)
        return [dy * raised(energy, -beta) - x * pull * (2 * beta * self._weight)]

    def _nearby(self, ops: Program, value: Expr, x: Tensor) -> Expr:
        """Return the sum over each element's window. A square is summed one axis at a time."""
        for axis in self._axes:
            size = x.shape[axis]
            reach = min(self._param.local_size // 2, max(size - 1, 0))
            shape = (*x.shape[:axis], size + 2 * reach, *x.shape[axis + 1 :])
            padded = ops.empty(self.checked_shape(shape), [x])
            ops.assign_all([(padded.narrow(axis, at, reach), 0) for at in (0, reach + size)])
            ops.assign(padded.narrow(axis, reach, size), value)
            value = _sliding_sum(ops, padded, axis, 2 * reach + 1)
        return value


def _sliding_sum(ops: Program, x: Tensor, axis: int, taps: int) -> Expr:
    size = x.shape[axis] - taps + 1
    if taps <= _MAX_UNROLLED:
        return total(x.narrow(axis, tap, size) for tap in range(taps))
    first = x.narrow(axis, 0, size)
    return ops.sum(first.view((taps, *first.shape), (x.strides[axis], *first.strides)), 0)[0]
