"""Combines any number of terms, with neither a deep expression nor a kernel that grows."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeVar

from ...backends.ir.expr import Expr
from ...backends.ir.program import Program

TermT = TypeVar("TermT")

_TERMS_PER_PASS = 8


def chunked_reduce(
    ops: Program, combine: Callable[[Expr, TermT], Expr], start: Expr, terms: Sequence[TermT]
) -> Expr:
    """Reduce from the left. Many terms take several passes over one tensor, which never fuse."""
    value = reduce(combine, terms[:_TERMS_PER_PASS], start)
    if len(terms) <= _TERMS_PER_PASS:
        return value
    result = ops.map(value)
    for first in range(_TERMS_PER_PASS, len(terms), _TERMS_PER_PASS):
        so_far: Expr = result
        ops.assign(result, reduce(combine, terms[first : first + _TERMS_PER_PASS], so_far))
    return result
