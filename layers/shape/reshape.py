"""Layers that give their bottom a new shape, and leave its elements in order."""

from collections.abc import Sequence
from math import prod

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Gradients, Layer
from ..core.registry import register

_BLOCK = "reshape_param"


class _Reshaping(Layer):
    shares_bottom = True

    def setup(self, shapes: Sequence[Shape]) -> None:
        if self.spec.top[0] == self.spec.bottom[0]:
            raise self.error(f"{self.spec.type} cannot work in place. Rename its top.", "top")

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return [ops.reshape(bottoms[0], self.checked_shape(self._new_shape(bottoms[0].shape)))]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return [ops.reshape(context.gradients[0], context.bottoms[0].shape)]

    def _new_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError


@register("Flatten")
class Flatten(_Reshaping):
    """Merges the axes from `axis` (1 by default) to `end_axis` (the last) into one."""

    settings = ("flatten_param",)

    def _new_shape(self, shape: Shape) -> Shape:
        param = self.spec.flatten_param
        start, stop = self.axis(param.axis, shape), self.axis(param.end_axis, shape) + 1
        if start > stop:
            message = f"end_axis {param.end_axis} lies before axis {param.axis} in a bottom of"
            raise self.error(f"{message} shape {shape}.", "flatten_param")
        return (*shape[:start], prod(shape[start:stop]), *shape[stop:])


@register("Reshape")
class Reshape(_Reshaping):
    """Replaces `num_axes` axes from `axis` on, or by default all, with `shape`.

    A dim of 0 copies the bottom's size at that place, and one dim of -1 takes what is left. An
    axis of -1 means after the last.
    """

    settings = (_BLOCK,)

    def _new_shape(self, shape: Shape) -> Shape:
        dims, (start, stop) = list(self.spec.reshape_param.shape.dim), self._replaced(shape)
        if dims.count(-1) > 1 or min(dims, default=0) < -1:
            message = f"the dims are {dims}, but only one may be negative, and it must be -1."
            raise self.error(message, _BLOCK, "shape")
        if 0 in dims[len(shape) - start :]:
            message = f"a dim of 0 in {dims} has no size to copy in a bottom of shape {shape}."
            raise self.error(message, _BLOCK, "shape")
        middle = [dim or shape[axis] for axis, dim in enumerate(dims, start)]
        sizes = [*shape[:start], *middle, *shape[stop:]]
        known = abs(prod(sizes))
        result = tuple(prod(shape) // max(known, 1) if size == -1 else size for size in sizes)
        if prod(result) != prod(shape):
            raise self.error(
                f"a bottom of shape {shape} has {prod(shape)} elements, which do not make "
                f"{tuple(sizes)}. Use a dim of 0 to copy a size, or -1 for what is left.",
                _BLOCK,
                "shape",
            )
        return result

    def _replaced(self, shape: Shape) -> tuple[int, int]:
        param, rank = self.spec.reshape_param, len(shape)
        start = param.axis if param.axis >= 0 else rank + 1 + param.axis
        stop = rank if param.num_axes == -1 else start + param.num_axes
        if not 0 <= start <= stop <= rank:
            message = f"axis {param.axis} and num_axes {param.num_axes} do not lie within a bottom"
            raise self.error(f"{message} of shape {shape}.", _BLOCK)
        return start, stop
