"""Reads a bottom whose values are row indices."""

from ...backends.ir.expr import Expr, to_int
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from .error_flag import DeferredError
from .layer import Layer


def read_indices(layer: Layer, ops: Program, given: Tensor, count: int, limit: str) -> Expr:
    """Truncate `given` to integers. One outside range(count) is an error that cites `limit`."""
    index = to_int(given)
    deferred_error = DeferredError(
        layer.about("index "), f" is out of range for {limit}. Indices run from 0 to {count - 1}."
    )
    layer.context.session.error_flag.watch(
        ops, (index < 0) | (index >= count), given, deferred_error
    )
    return index
