"""Emits a formula as vector instructions, with vectorised exp, log and tanh."""

from collections.abc import Callable, Mapping, Sequence
from math import factorial, inf, log, nan

from ...ir.expr import Kind
from ...ir.formula import Instruction
from .kernel import Argument, Arguments
from .llvm_ir import Vector

# The high part has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = log(2) - _LN2_HIGH
# Adding this rounds a float to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    value = x.match(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value.multiply_add(x, coefficient)
    return value


def _clamp(x: Vector, lowest: float, highest: float) -> Vector:
    """Clamp `x`, letting NaN through."""
    x = x.match(lowest).where(x < lowest, x)
    return x.match(highest).where(x > highest, x)


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """Return the integer n, and q near 0, for which e**x = 2**n * (1 + q)."""
    rounded = x.multiply_add(1 / log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))
    series = _polynomial(r, [1 / factorial(power) for power in range(2, 8)])
    return rounded.convert("bitcast", "i32") - _ROUNDER_BITS, series.multiply_add(r * r, r)


def _two_to(n: Vector) -> Vector:
    return (n + 127).binary("shl", 23).convert("bitcast", "float")


def _exp(x: Vector) -> Vector:
    n, q = _exp_parts(_clamp(x, -104, 89))
    half = n.binary("ashr", 1)  # two factors, since 2**n itself may not be a float
    return (q + 1) * _two_to(half) * _two_to(n - half)


def _tanh(x: Vector) -> Vector:
    n, q = _exp_parts(_clamp(x.function("fabs"), 0, 10) * 2)
    scale = _two_to(n)
    exp_minus_one = scale.multiply_add(q, scale - 1)
    return (exp_minus_one / (exp_minus_one + 2)).function("copysign", x)


def _log(x: Vector) -> Vector:
    # x = 2**n * m with m between the roots of 1/2 and 2, and ln m = 2 atanh((m - 1) / (m + 1)).
    bits = x.convert("bitcast", "i32")
    exponent = (bits - _SQRT_HALF_BITS).binary("ashr", 23)
    m = (bits - exponent.binary("shl", 23)).convert("bitcast", "float")
    s = (m - 1) / (m + 1)
    n = exponent.convert("sitofp", "float")
    near = s * _polynomial(s * s, [2 / odd for odd in range(1, 11, 2)])
    value = n.multiply_add(_LN2_HIGH, n.multiply_add(_LN2_LOW, near)).where(x < inf, x)
    return value.where(x >= 2.0**-126, -inf).where(x >= 0, nan)


_FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "add": Vector.__add__,
    "subtract": Vector.__sub__,
    "multiply": Vector.__mul__,
    "divide": Vector.__truediv__,
    "power": lambda x, y: x.function("pow", y),
    "abs": lambda x: x.function("fabs"),
    "sqrt": lambda x: x.function("sqrt"),
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "less": Vector.__lt__,
    "less_equal": Vector.__le__,
    "equal": Vector.equals,
    "and": lambda x, y: x.binary("and", y),
    "or": lambda x, y: x.binary("or", y),
    "xor": lambda x, y: x.binary("xor", y),
    "not": lambda x: x.binary("xor", 1),
    "where": lambda condition, x, y: x.where(condition, y),
    "to_real": lambda x: x.convert("sitofp", "float"),
    "truncate": lambda x: x.convert("fptosi", "i32"),
}
_SHIFTS = {"shift_left": "shl", "shift_right": "lshr"}


def evaluate(
    instructions: Sequence[Instruction],
    arguments: Arguments,
    lanes: int,
    read: Callable[..., Vector],
) -> list[Vector]:
    """Return each instruction's value. `read(instruction, *values)` loads from operands."""
    values: list[Vector] = []
    for instruction in instructions:
        inputs = [values[number] for number in instruction.arguments]
        if instruction.function == "constant":
            bits = arguments[f"constant{instruction.literal}"].splat(lanes)
            values.append(
                bits.convert("bitcast", "float") if instruction.kind is Kind.REAL else bits
            )
        elif instruction.function in _SHIFTS:
            values.append(inputs[0].binary(_SHIFTS[instruction.function], instruction.literal))
        elif instruction.function in _FUNCTIONS:
            values.append(_FUNCTIONS[instruction.function](*inputs))
        else:
            values.append(read(instruction, *inputs))
    return values


def constant_arguments(constants: Sequence[float]) -> Mapping[str, Argument]:
    return {f"constant{number}": value for number, value in enumerate(constants)}
