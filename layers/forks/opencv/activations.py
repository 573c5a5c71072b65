"""OpenCV's functions of one element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import pi, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....backends.ir import expr
from ....backends.ir.expr import Expr, exp, maximum, minimum, sign, tanh, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...activation.gelu import erf, gelu
from ...activation.sigmoid import softplus
from .settings import OpenCVLayer


@dataclass(frozen=True)
class Formula:
    """A function of x and of some settings, and the defaults of those settings."""

    function: Callable[..., Expr]
    defaults: dict[str, float] = field(default_factory=dict)


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return maximum(minimum(x * alpha + beta, 1), 0)


def _approximate_gelu(x: Expr) -> Expr:
    return x * 0.5 * (1 + tanh((x + x * x * x * 0.044715) * sqrt(2 / pi)))


FORMULAS = {
    "Celu": Formula(lambda x, alpha: where(x > 0, x, (exp(x / alpha) - 1) * alpha), {"alpha": 1.0}),
    "Erf": Formula(erf),
    "Gelu": Formula(gelu),
    "GeluApproximation": Formula(_approximate_gelu),
    "HardSigmoid": Formula(_hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": Formula(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5)),
    "Identity": Formula(lambda x: x),
    "Reciprocal": Formula(lambda x: 1 / x),
    "Selu": Formula(
        lambda x, alpha, gamma: where(x > 0, x, (exp(x) - 1) * alpha) * gamma,
        {"alpha": 1.6732632, "gamma": 1.050701},
    ),
    "Shrink": Formula(
        lambda x, bias, lambd: where(abs(x) > lambd, x - sign(x) * bias, 0),
        {"bias": 0.0, "lambd": 0.5},
    ),
    "Sign": Formula(sign),
    "Softplus": Formula(softplus),
    "Softsign": Formula(lambda x: x / (1 + abs(x))),
    "Sqrt": Formula(expr.sqrt),
    "ThresholdedRelu": Formula(lambda x, alpha: where(x > alpha, x, 0), {"alpha": 1.0}),
}

NUMPY_FUNCTIONS: dict[str, Callable[[NDArray[Any]], Any]] = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Floor": np.floor,
    "Not": lambda x: np.floor(1 - x),
    "Round": np.rint,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Tan": np.tan,
}
"""The functions that no back end has. They are too rare in nets to deserve kernels."""


class Activation(OpenCVLayer):
    """The function that `FORMULAS` or `NUMPY_FUNCTIONS` gives for its type."""

    @property
    def arguments(self) -> dict[str, float]:
        defaults = FORMULAS[self.spec.type].defaults if self.spec.type in FORMULAS else {}
        return {name: self.setting(name, default) for name, default in defaults.items()}

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        if formula := FORMULAS.get(self.spec.type):
            return [formula.function(bottoms[0], **self.arguments)]
        function = partial(_apply, NUMPY_FUNCTIONS[self.spec.type])
        return ops.host(function, bottoms, [bottoms[0].shape])


def _apply(function: Callable[[NDArray[Any]], Any], x: NDArray[Any]) -> list[NDArray[Any]]:
    with np.errstate(all="ignore"):
        return [function(x)]
