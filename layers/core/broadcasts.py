"""Broadcasts a small tensor over adjacent axes of a bottom, and sums its gradient."""

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor


def aligned(small: Tensor, axis: int, rank: int) -> Tensor:
    """Return a view with `rank` axes, in which those of `small` start at `axis`."""
    before, after = [None] * axis, [None] * (rank - axis - small.rank)
    return small[(*before, *[slice(None)] * small.rank, *after)]


def summed_to(ops: Program, value: Expr, axis: int, shape: Shape) -> Tensor:
    """Sum the gradient `value` down to the `shape` of an `aligned` tensor."""
    others = [a for a in range(len(value.shape)) if not axis <= a < axis + len(shape)]
    return ops.reshape(ops.sum(value, others) if others else value, shape)
