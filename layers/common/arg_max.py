from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr, to_real
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import Layer
from ..core.registry import register

_BLOCK = "argmax_param"


@register("ArgMax")
class ArgMax(Layer):
    """The indices of the `top_k` largest values, largest first. In a tie, the last comes first.

    With `axis`, the top has top_k in place of that axis, and `out_max_val` gives values in place
    of indices. Without `axis`, each sample is searched as a whole, and the top is (batch, 1,
    top_k), padded with ones to the bottom's rank; `out_max_val` adds the values as a second
    channel. NaN ranks lowest.
    """

    settings = (_BLOCK,)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (x,), param = bottoms, self.spec.argmax_param
        if param.HasField("axis"):
            indices, values = self._largest(ops, x, self.axis(param.axis, x.shape))
            return [values if param.out_max_val else indices]
        batch = x.shape[self.axis(0, x.shape)]
        found = self._largest(ops, ops.reshape(x, (batch, prod(x.shape[1:]))), 1)
        y = ops.empty((batch, 2 if param.out_max_val else 1, param.top_k))
        for channel in range(y.shape[1]):
            ops.assign(y[:, channel], found[channel])
        return [ops.reshape(y, (*y.shape, *[1] * (x.rank - 3)))]

    def _largest(self, ops: Program, x: Tensor, axis: int) -> Sequence[Expr]:
        """Return the indices and the values of the `top_k` largest elements."""
        count, size = self.spec.argmax_param.top_k, x.shape[axis]
        if not 1 <= count <= size:
            message = f"top_k is {count}, but must lie between 1 and {size}, the number of values."
            raise self.error(message, _BLOCK, "top_k")
        if count == 1:
            backwards = x[(*[slice(None)] * axis, slice(None, None, -1))]
            return to_real(size - 1 - ops.argmax(backwards, axis)), ops.max(x, axis)
        # No primitive sorts. Caffe, too, runs this layer on the host.
        shape = x.narrow(axis, 0, count).shape
        return ops.host(partial(_sorted_down, axis=axis, count=count), [x], [shape, shape])


def _sorted_down(x: NDArray[Any], axis: int, count: int) -> list[NDArray[Any]]:
    rising = np.argsort(np.fmax(x, -np.inf), axis, kind="stable")
    indices = np.flip(rising, axis).take(range(count), axis)
    return [indices, np.take_along_axis(x, indices, axis)]
