"""Means over axes, and the gradient of standardising by them: what BatchNorm and MVN share."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ...backends.ir.expr import Expr, Operand, Shape, is_finite, maximum, where
from ...backends.ir.geometry import divide_up
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor


@dataclass(frozen=True)
class MaskedAxes:
    """The elements of a mean: those along `axes` for which `is_real`, if given, holds."""

    axes: Sequence[int]
    is_real: Expr | None
    count: Operand  # at least 1, so that the mean of nothing is 0

    @staticmethod
    def of(
        ops: Program, shape: Shape, axes: Sequence[int], is_real: Expr | None = None
    ) -> "MaskedAxes":
        count = prod(shape[axis] for axis in axes if is_real is None or is_real.shape[axis] == 1)
        if is_real is None:
            return MaskedAxes(axes, None, max(count, 1) * 1.0)
        return MaskedAxes(axes, is_real, ops.map(maximum(ops.sum(is_real, axes) * count, 1)))

    def masked(self, value: Expr) -> Expr:
        return value if self.is_real is None else where(self.is_real, value, 0)

    def mean(self, ops: Program, value: Expr) -> Tensor:
        """Return the mean. The reduced axes stay, with size 1."""
        return ops.map(ops.sum(self.masked(value), self.axes) * (1 / self.count))

    def variance(self, ops: Program, centred: Expr) -> Tensor:
        """Return the variance in a second pass, since E(x * x) - E(x) ** 2 loses precision."""
        return self.mean(ops, centred * centred)

    def moments(self, ops: Program, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance, reading most of `x` only once.

        Both are measured from the mean of an eighth of the elements. That is within three
        deviations of the true mean for any data, so the subtraction loses at most three bits.
        """
        if self.is_real is not None or not x.size:
            mean = self.mean(ops, x)
            return mean, self.variance(ops, x - mean)
        axis = self.axes[min(1, len(self.axes) - 1)]
        sample = x.narrow(axis, 0, divide_up(x.shape[axis], 8))
        origin = MaskedAxes.of(ops, sample.shape, self.axes).mean(ops, sample)
        distance = x - origin
        shift, square = self.mean(ops, distance), self.mean(ops, distance * distance)
        variance = where(is_finite(square), maximum(square - shift * shift, 0), square)
        return ops.map(origin + shift), ops.map(variance)

    def standardised_gradient(self, ops: Program, y: Expr, dy: Tensor) -> Expr:
        """Return the gradient of x times the deviation, where y = (x - mean) / deviation."""
        return self.masked(dy - self.mean(ops, dy) - y * self.mean(ops, dy * y))
