from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ...backends.ir.expr import Constant, Expr, equal, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, positions_along
from ...protos.fields import given_fields
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register

_BLOCK = "maxout_param"
# Up to this many pieces are unrolled, which takes a single pass in each direction.
_FEW = 8


class _Saved(NamedTuple):
    pieces: Tensor  # the bottom, as (batch, units, pieces, *spatial)
    argmax_indices: Tensor  # the number of each unit's largest piece


@register("Maxout")
class Maxout(Layer):
    """The maximum of each `pieces` adjacent channels. In a tie, the first gets the gradient.

    Two forks' spellings are read too: `chgroup_sz` is `pieces`, and `num_output` is the number of
    channels that are left.
    """

    settings = (_BLOCK,)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        pieces = self._split(ops, bottoms[0])
        if pieces.shape[2] > _FEW:
            argmax_indices = ops.argmax(pieces, 2)[:, :, 0]
            return Forward([ops.max(pieces, 2)[:, :, 0]], _Saved(pieces, argmax_indices))
        best: Expr = Constant(-inf)
        winner: Expr = Constant(0)
        for number in range(pieces.shape[2]):
            wins = pieces[:, :, number] > best
            best, winner = where(wins, pieces[:, :, number], best), where(wins, number, winner)
        y, argmax_indices = ops.map_all([best, winner])
        return Forward([y], _Saved(pieces, argmax_indices))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        (x,), (dy,), (pieces, argmax_indices) = context.bottoms, context.gradients, context.saved
        shape = pieces.shape
        dx = ops.empty(shape, [pieces])
        if shape[2] > _FEW:
            won = equal(argmax_indices[:, :, None], positions_along(shape, 2))
            ops.assign(dx, where(won, dy[:, :, None], 0))
        else:
            shares = [where(equal(argmax_indices, number), dy, 0) for number in range(shape[2])]
            ops.assign_all([(dx[:, :, number], share) for number, share in enumerate(shares)])
        ops.densities.spread(dy, dx)
        return [ops.reshape(dx, x.shape)]

    def _split(self, ops: Program, x: Tensor) -> Tensor:
        """View `x` as (batch, units, pieces, *spatial)."""
        param, channels = self.spec.maxout_param, x.shape[self.axis(1, x.shape)]
        if len(given := given_fields(param)) > 1:
            raise self.error(f"give only one of {' and '.join(given)}.", _BLOCK)
        pieces = given.get("chgroup_sz", param.pieces)
        if "num_output" in given:
            if param.num_output == 0 or channels % param.num_output:
                raise self.error(
                    f"{channels} channels do not divide into {param.num_output} units."
                )
            pieces = channels // param.num_output
        if pieces == 0 or channels % pieces:
            raise self.error(f"{channels} channels do not divide into groups of {pieces} pieces.")
        return ops.reshape(x, (x.shape[0], channels // pieces, pieces, *x.shape[2:]))
