"""Reads a bottom whose values name rows of something else."""

from ...backends.ir.expr import Expr, to_int
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from .error_flag import DeferredError
from .layer import Layer


def read_indices(layer: Layer, ops: Program, given: Tensor, count: int, limit: str) -> Expr:
    """Truncates `given`. One that is not in range(count) raises the error flag, citing `limit`."""
    index = to_int(given)
    complaint = DeferredError(
        layer.about("index "), f" is out of range for {limit}. Indices run from 0 to {count - 1}."
    )
    layer.context.session.error_flag.watch(ops, (index < 0) | (index >= count), given, complaint)
    return index
