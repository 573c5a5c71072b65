"""Power, Exp and Log: functions of shift + scale * x."""

import math
from collections.abc import Sequence

from ...backends.ir.expr import Constant, Expr, Shape, exp, log, sqrt
from ...protos import caffe_pb2 as pb
from ..core.layer import Layer
from ..core.registry import register
from .base import Elementwise

# Each squaring doubles the rounding error.
_MAX_MULTIPLIED = 16


def raised(x: Expr, exponent: float) -> Expr:
    """Return x ** exponent through vectorised functions, since a CPU's pow is scalar."""
    if exponent == 0:
        return Constant(1.0, x.shape)
    if not abs(exponent) <= _MAX_MULTIPLIED:
        return x**exponent
    if exponent % 0.25:
        return exp(log(x) * exponent)
    if exponent < 0:
        return 1 / raised(x, -exponent)
    if exponent % 1:
        return raised(sqrt(x), exponent * 2)
    if exponent == 1:
        return x
    return x * raised(x, exponent - 1) if exponent % 2 else raised(x * x, exponent / 2)


@register("Power")
class Power(Elementwise):
    """(`shift` + `scale` * x) ** `power`."""

    settings = ("power_param",)

    def value(self, x: Expr) -> Expr:
        param = self.spec.power_param
        return raised(_affine(x, param), param.power)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        param = self.spec.power_param
        factor = param.power * param.scale
        if factor == 0:
            return Constant(0.0, x.shape)
        return dy * factor * raised(_affine(x, param), param.power - 1)


@register("Exp")
class Exp(Elementwise):
    """`base` ** (`shift` + `scale` * x). A base of -1, the default, means e."""

    settings = ("exp_param",)
    rereads_bottoms = slice(0)
    rereads_tops = True

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._log_base = _log_of_base(self, "exp_param", self.spec.exp_param.base)

    def value(self, x: Expr) -> Expr:
        return exp(_affine(x, self.spec.exp_param) * self._log_base)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * y * (self.spec.exp_param.scale * self._log_base)


@register("Log")
class Log(Elementwise):
    """The logarithm of `shift` + `scale` * x. A `base` of -1, the default, means e."""

    settings = ("log_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._log_base = _log_of_base(self, "log_param", self.spec.log_param.base)
        if self._log_base == 0:
            raise self.error("there is no logarithm to base 1. Use -1 for e.", "log_param", "base")

    def value(self, x: Expr) -> Expr:
        return log(_affine(x, self.spec.log_param)) * (1 / self._log_base)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        param = self.spec.log_param
        return dy * (param.scale / self._log_base) / _affine(x, param)


def _affine(x: Expr, param: pb.PowerParameter | pb.ExpParameter | pb.LogParameter) -> Expr:
    # With a scale of 0 the result is a constant, even where x is not finite.
    return x * param.scale + param.shift if param.scale else Constant(param.shift, x.shape)


def _log_of_base(layer: Layer, block: str, base: float) -> float:
    if base == -1:
        return 1.0
    if not 0 < base < math.inf:
        raise layer.error(f"base is {base:g}, but must be positive, or -1 for e.", block, "base")
    return math.log(base)
