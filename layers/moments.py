"""Means over axes, and the gradient of standardising by them: what BatchNorm and MVN share."""

from collections.abc import Sequence
from math import prod

from ..backends.expr import Expr
from ..backends.program import Program
from ..backends.tensor import Tensor


def mean(ops: Program, value: Expr, axes: Sequence[int]) -> Tensor:
    """The axes stay, with size 1. The mean of nothing is 0."""
    count = prod(value.shape[axis] for axis in axes)
    return ops.map(ops.sum(value, axes) * (1 / max(count, 1)))


def variance(ops: Program, centred: Expr, axes: Sequence[int]) -> Tensor:
    """It takes a pass of its own, since E(x * x) - E(x) ** 2 cancels when the mean is large."""
    return mean(ops, centred * centred, axes)


def standardised_gradient(ops: Program, y: Tensor, dy: Tensor, axes: Sequence[int]) -> Expr:
    """The gradient of x, times the deviation, where y = (x - mean) / deviation."""
    return dy - mean(ops, dy, axes) - y * mean(ops, dy * y, axes)
