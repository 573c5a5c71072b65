from collections.abc import Sequence

from ..backends.expr import Expr, equal, where
from ..backends.program import Program
from ..backends.tensor import Tensor, positions_along
from .layer import Flow, Gradients, Layer
from .registry import register


@register("Maxout")
class Maxout(Layer):
    """The maximum of each `pieces` adjacent channels. The first of equals gets the gradient."""

    settings = ("maxout_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return [ops.max(self._pieces(ops, bottoms[0]), 2)[:, :, 0]]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        (x,), (dy,) = flow.bottoms, flow.gradients
        pieces = self._pieces(ops, x)
        won = equal(ops.argmax(pieces, 2), positions_along(pieces.shape, 2))
        return [ops.reshape(ops.like(where(won, dy[:, :, None], 0), pieces), x.shape)]

    def _pieces(self, ops: Program, x: Tensor) -> Tensor:
        """(batch, units, pieces, *spatial)"""
        channels, pieces = x.shape[self.axis(1, x.shape)], self.spec.maxout_param.pieces
        if pieces == 0 or channels % pieces:
            message = f"{channels} channels do not divide into groups of {pieces} pieces."
            raise self.error(message)
        return ops.reshape(x, (x.shape[0], channels // pieces, pieces, *x.shape[2:]))
