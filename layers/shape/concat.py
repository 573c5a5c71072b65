"""Concat and Slice, each of which is the other's gradient."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from ...backends.ir.expr import Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos.fields import given_fields
from ..core.layer import BackwardContext, Forward, Gradients, Layer, at_least
from ..core.registry import register


@register("Concat")
class Concat(Layer):
    """Joins its bottoms along `axis`, which is 1 by default. Their other sizes must agree."""

    bottom_count = at_least(1)
    settings = ("concat_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[int]:
        first = bottoms[0]
        axis = _axis(self, "concat_dim", first.shape)
        for name, x in zip(self.spec.bottom, bottoms, strict=True):
            if x.rank != first.rank or _resized(x, axis, first.shape[axis]) != first.shape:
                raise self.error(
                    f'the bottoms may differ on axis {axis} only, but "{self.spec.bottom[0]}" has '
                    f'shape {first.shape} and "{name}" has {x.shape}.'
                )
        return Forward([_joined(ops, bottoms, axis, bottoms)], axis)

    def backward(self, ops: Program, context: BackwardContext[int]) -> Gradients:
        axis = context.saved
        edges = accumulate((x.shape[axis] for x in context.bottoms), initial=0)
        return _pieces(context.gradients[0], axis, list(edges))


@register("Slice")
class Slice(Layer):
    """Cuts its bottom along `axis` into a piece for each top: at each `slice_point`, or evenly."""

    top_count = at_least(1)
    settings = ("slice_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[int]:
        (x,) = bottoms
        axis = _axis(self, "slice_dim", x.shape)
        return Forward(_pieces(x, axis, self._edges(axis, x.shape[axis])), axis)

    def backward(self, ops: Program, context: BackwardContext[int]) -> Gradients:
        axis = context.saved
        return [_joined(ops, context.gradients, axis, context.bottoms)]

    def _edges(self, axis: int, size: int) -> list[int]:
        points, tops = list(self.spec.slice_param.slice_point), len(self.spec.top)
        if not points:
            if size % tops:
                raise self.error(
                    f"axis {axis} has size {size}, which does not divide among {tops} tops. "
                    "Give slice_point for uneven pieces."
                )
            return [size // tops * number for number in range(tops + 1)]
        if len(points) != tops - 1:
            message = f"{tops} tops need {tops - 1} slice_point(s), not {len(points)}."
            raise self.error(message, "slice_param", "slice_point")
        if any(low >= high for low, high in pairwise([0, *points, size + 1])):
            message = f"the slice points {points} must rise from 1 to at most {size}, the size of"
            raise self.error(f"{message} axis {axis}.", "slice_param", "slice_point")
        return [0, *points, size]


def _axis(layer: Layer, old_name: str, shape: Shape) -> int:
    (block,) = layer.settings
    given = given_fields(getattr(layer.spec, block))
    if "axis" in given and old_name in given:
        raise layer.error(f"give either axis or {old_name}, not both.", block)
    return layer.axis(given.get("axis", given.get(old_name, 1)), shape)


def _resized(x: Tensor, axis: int, size: int) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _pieces(whole: Tensor, axis: int, edges: Sequence[int]) -> list[Tensor]:
    return [whole.narrow(axis, start, stop - start) for start, stop in pairwise(edges)]


def _joined(ops: Program, pieces: Sequence[Tensor], axis: int, models: Sequence[Tensor]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    edges = list(accumulate((piece.shape[axis] for piece in pieces), initial=0))
    whole = ops.empty(_resized(pieces[0], axis, edges[-1]), models)
    for place, piece in zip(_pieces(whole, axis, edges), pieces, strict=True):
        ops.assign(place, piece)
    return whole
