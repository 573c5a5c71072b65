"""Elementwise expressions: written once in Python, evaluated by every back end.

Operands broadcast as in NumPy. Integers are 32 bits wide and wrap around. Python numbers reach a
kernel as arguments, never as source, so a new value compiles nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

from .sizes import concrete

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Expr | float"


class Kind(StrEnum):
    REAL = "real"
    INT = "int"
    BOOL = "bool"


class Expr:
    """A value for each position of `shape`. Use `equal` to compare: `==` is not elementwise."""

    shape: Shape

    @property
    def kind(self) -> Kind:
        raise NotImplementedError

    def __add__(self, other: Operand) -> Expr:
        return _arithmetic("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return _arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return _arithmetic("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return _arithmetic("subtract", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return _arithmetic("multiply", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return _arithmetic("multiply", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return _real_function("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return _real_function("divide", other, self)

    def __pow__(self, other: Operand) -> Expr:
        return _real_function("power", self, other)

    def __neg__(self) -> Expr:
        return self * -1

    def __abs__(self) -> Expr:
        return _real_function("abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return _comparison("less", self, other)

    def __le__(self, other: Operand) -> Expr:
        return _comparison("less_equal", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _comparison("less", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return _comparison("less_equal", other, self)

    def __and__(self, other: Operand) -> Expr:
        return _bitwise("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return _bitwise("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return _bitwise("xor", self, other)

    def __invert__(self) -> Expr:
        _expect(Kind.BOOL, self)
        return _apply("not", Kind.BOOL, self)

    def __lshift__(self, bits: int) -> Expr:
        return _shift("shift_left", self, bits)

    def __rshift__(self, bits: int) -> Expr:
        """A logical shift: zeros come in from the left."""
        return _shift("shift_right", self, bits)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use where()")


@dataclass(eq=False)
class Constant(Expr):
    """One number at every position. A Python int is an INT, a float a REAL."""

    value: float
    shape: Shape = ()

    @property
    def kind(self) -> Kind:
        return Kind.INT if isinstance(concrete(self.value), int) else Kind.REAL


@dataclass(eq=False, repr=False)
class Apply(Expr):
    """`function` of `arguments`. Only a shift has a `literal`: its count of bits."""

    function: str
    arguments: tuple[Expr, ...]
    result: Kind
    shape: Shape
    literal: int = 0

    @property
    def kind(self) -> Kind:
        return self.result


def as_expr(operand: Operand) -> Expr:
    if isinstance(operand, bool):
        raise TypeError("expected an expression or a number but got a bool; use equal(), not ==")
    return operand if isinstance(operand, Expr) else Constant(operand)


def broadcast_shapes(first: Shape, second: Shape) -> Shape:
    """Broadcast two shapes. Unlike NumPy's function of this name, it takes symbolic sizes."""
    if not second or first == second:
        return first
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    if any(a != 1 and b != 1 and a != b for a, b in zip(*padded, strict=True)):
        raise ValueError(f"cannot broadcast {first} and {second} to one shape")
    return tuple(b if a == 1 else a for a, b in zip(*padded, strict=True))


def zeros(shape: Shape) -> Expr:
    return Constant(0.0, shape)


def total(terms: Iterable[Expr]) -> Expr:
    """Sum the terms pairwise, which keeps the expression shallow. No terms give 0."""
    sums = list(terms) or [Constant(0.0)]
    while len(sums) > 1:
        sums = [sum(sums[n + 1 : n + 2], sums[n]) for n in range(0, len(sums), 2)]
    return sums[0]


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    _expect(Kind.BOOL, condition)
    first, second = _promote(if_true, if_false)
    return _apply("where", first.kind, condition, first, second)


def equal(left: Operand, right: Operand) -> Expr:
    return _comparison("equal", left, right)


def maximum(first: Operand, second: Operand) -> Expr:
    """Return the maximum as C++'s std::max does: only a NaN in `first` propagates."""
    return where(as_expr(first) < second, second, first)


def minimum(first: Operand, second: Operand) -> Expr:
    return where(as_expr(first) > second, second, first)


def sign(x: Expr) -> Expr:
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0))


def is_finite(x: Expr) -> Expr:
    return abs(x) < float("inf")


def sqrt(x: Expr) -> Expr:
    return _real_function("sqrt", x)


def exp(x: Expr) -> Expr:
    return _real_function("exp", x)


def log(x: Expr) -> Expr:
    return _real_function("log", x)


def tanh(x: Expr) -> Expr:
    return _real_function("tanh", x)


def to_real(operand: Operand) -> Expr:
    x = as_expr(operand)
    if isinstance(x, Constant):
        return Constant(x.value * 1.0, x.shape)
    if x.kind is Kind.BOOL:
        return where(x, 1.0, 0.0)
    return _apply("to_real", Kind.REAL, x) if x.kind is Kind.INT else x


def to_int(x: Expr) -> Expr:
    """Round toward zero and saturate. NaN gives the lowest integer, which is no valid index."""
    if x.kind is Kind.BOOL:
        return where(x, 1, 0)
    if x.kind is Kind.INT:
        return x
    lowest, highest = -(2.0**31), 2.0**31 - 128
    return _apply("truncate", Kind.INT, where(x > lowest, minimum(x, highest), lowest))


def _apply(function: str, result: Kind, *arguments: Expr, literal: int = 0) -> Expr:
    shape = arguments[0].shape
    for argument in arguments[1:]:
        shape = broadcast_shapes(shape, argument.shape)
    return Apply(function, arguments, result, shape, literal)


def _expect(kind: Kind, x: Expr) -> None:
    if x.kind is not kind:
        raise TypeError(f"expected a {kind.value} expression but got a {x.kind.value} one")


def _promote(left: Operand, right: Operand) -> tuple[Expr, Expr]:
    first, second = as_expr(left), as_expr(right)
    convert = to_real if Kind.REAL in (first.kind, second.kind) else to_int
    return convert(first), convert(second)


def _arithmetic(function: str, left: Operand, right: Operand) -> Expr:
    first, second = _promote(left, right)
    return _apply(function, first.kind, first, second)


def _real_function(function: str, *operands: Operand) -> Expr:
    return _apply(function, Kind.REAL, *map(to_real, operands))


def _comparison(function: str, left: Operand, right: Operand) -> Expr:
    return _apply(function, Kind.BOOL, *_promote(left, right))


def _bitwise(function: str, left: Expr, right: Operand) -> Expr:
    second = as_expr(right)
    _expect(Kind.BOOL if left.kind is Kind.BOOL else Kind.INT, left)
    _expect(left.kind, second)
    return _apply(function, left.kind, left, second)


def _shift(function: str, x: Expr, bits: int) -> Expr:
    _expect(Kind.INT, x)
    if not 0 < bits < 32:
        raise ValueError(f"expected a shift of 1 to 31 bits but got {bits}")
    return _apply(function, Kind.INT, x, literal=bits)
