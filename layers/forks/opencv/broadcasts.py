"""Caffe's own layers, with the further shapes that OpenCV lets them take."""

from collections.abc import Sequence
from math import prod

from ....backends.ir.expr import Expr, Shape
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...common.eltwise import Eltwise
from ...normalization.scale import Scale
from ...shape.reshape import Reshape


class BroadcastingEltwise(Eltwise):
    """A bottom of shape (N, C, 1, 1) is repeated over the positions of the others."""

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        full = next((x.shape for x in bottoms if x.shape[2:] != (1,) * (x.rank - 2)), ())
        gate = (*full[:2], *[1] * (len(full) - 2))
        spread = [x.broadcast_to(full) if full and x.shape == gate else x for x in bottoms]
        return super().forward(ops, spread)


class BroadcastingScale(Scale):
    """A second bottom of any shape fits, if it has as many elements as some axes from `axis` on."""

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        if len(bottoms) == 2 and not self.blobs:
            x, scale = bottoms
            bottoms = [x, ops.reshape(scale, self.operand_shape(x.shape, scale.shape))]
        return super().forward(ops, bottoms)

    def operand_shape(self, shape: Shape, given: Shape) -> Shape:
        """Return the shape in which Caffe would want a second bottom of the `given` shape."""
        rest = shape[self.axis(self.spec.scale_param.axis, shape) :] if given else ()
        if rest[: len(given)] == given:
            return given
        runs = (rest[:count] for count in range(len(rest) + 1))
        return next((run for run in runs if prod(run) == prod(given)), given)


class BatchedReshape(Reshape):
    """If every dim is given, and the bottom has more elements, its leading axes are kept."""

    def _replaced(self, shape: Shape) -> tuple[int, int]:
        (start, stop), dims = super()._replaced(shape), self.spec.reshape_param.shape.dim
        if min(dims, default=0) < 1:
            return start, stop
        starts = (*range(start, stop), *reversed(range(start)))
        return next((axis for axis in starts if prod(shape[axis:stop]) == prod(dims)), start), stop
