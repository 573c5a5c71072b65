from math import pi, sqrt

from ...backends.ir.expr import Expr, exp, sign
from ..core.registry import register
from .base import Elementwise


def erf(x: Expr) -> Expr:
    """Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7."""
    return _erf_from(x, exp(-x * x))


def _erf_from(x: Expr, gaussian: Expr) -> Expr:
    t = 1 / (1 + abs(x) * 0.3275911)
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return sign(x) * (1 - series * gaussian)


def _normal_distribution(x: Expr) -> tuple[Expr, Expr]:
    """Return its cumulative distribution function and its density."""
    gaussian = exp(x * x * -0.5)
    return 0.5 + 0.5 * _erf_from(x * sqrt(0.5), gaussian), gaussian * (1 / sqrt(2 * pi))


def gelu(x: Expr) -> Expr:
    return x * _normal_distribution(x)[0]


@register("GELU")
class GELU(Elementwise):
    """x times the standard normal distribution function of x. Not in Caffe."""

    def value(self, x: Expr) -> Expr:
        return gelu(x)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        cumulative, density = _normal_distribution(x)
        return dy * (cumulative + x * density)
