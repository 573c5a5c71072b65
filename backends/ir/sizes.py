"""Symbolic sizes, which let one recorded and lowered program serve many input shapes.

A `Size` stands in for a number while ordinary code runs. Its arithmetic is written to a
`SizeTrace`, which can later be evaluated for other input sizes. Whenever the code branches on a
size, or needs a real int, the outcome becomes a guard. Where all the guards hold, running the
code again would give exactly the same result, so it need not run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Function = Callable[[Any, Any], Any]
_Step = tuple[int, Function, int, int]  # the node, and the function of two others that gives it


class Guards:
    """The values that some nodes of a trace must have."""

    def __init__(self, expected: Mapping[int, Any]) -> None:
        self._select = operator.itemgetter(0, *expected)
        self._expected = (0, *expected.values()) if expected else 0

    def hold(self, values: Sequence[Any] | Mapping[int, Any]) -> bool:
        return bool(self._select(values) == self._expected)


class SizeTrace:
    """Straight-line arithmetic over the input sizes. Node 0 is always zero."""

    def __init__(self) -> None:
        self.values: list[Any] = [0]  # of each node, at the sizes that were bound last
        self._integers: NDArray[np.int64] | None = None
        self._inputs: list[int] = []
        self._steps: list[_Step] = []
        self._nodes: dict[tuple[Any, ...], int] = {}
        self._guards: dict[int, Any] | None = None

    def input(self, value: int) -> int:
        """Return a new input size. It is typed as the int that it stands in for."""
        self._inputs.append(len(self.values))
        self.values.append(value)
        return cast(int, Size(self, self._inputs[-1]))

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(self.values[node] for node in self._inputs)

    def bind(self, inputs: Sequence[int]) -> None:
        """Evaluate every node for these input sizes."""
        if tuple(inputs) != self.inputs:
            self._evaluate(self.values, inputs, self._steps)
            self._integers = None

    def integers(self) -> NDArray[np.int64]:
        """Return `values` as an array."""
        if self._integers is None or len(self._integers) != len(self.values):
            self._integers = np.array(self.values, np.int64)
        return self._integers

    def test_for(self, expected: Mapping[int, Any]) -> Callable[[Sequence[int]], bool]:
        """Return a function that tells whether these guards hold at given input sizes.

        It evaluates only the nodes that they need, and binds nothing.
        """
        needed, steps = set(expected), []
        for step in reversed(self._steps):
            if step[0] in needed:
                needed.update(step[2:])
                steps.append(step)
        steps.reverse()
        values, guards = {node: self.values[node] for node in {0, *needed}}, Guards(expected)

        def test(inputs: Sequence[int]) -> bool:
            self._evaluate(values, inputs, steps)
            return guards.hold(values)

        return test

    def _evaluate(self, values: Any, inputs: Sequence[int], steps: Sequence[_Step]) -> None:
        for node, value in zip(self._inputs, inputs, strict=True):
            values[node] = value
        for node, function, left, right in steps:
            try:
                values[node] = function(values[left], values[right])
            except ZeroDivisionError:  # in a branch that the guards rule out at these sizes
                values[node] = 0

    @contextmanager
    def guarding(self) -> Iterator[dict[int, Any]]:
        """Collect the guards of the code in the block. Sizes can be compared only in one."""
        outer, self._guards = self._guards, {}
        try:
            yield self._guards
        finally:
            self._guards = outer

    def apply(self, function: Function, left: Any, right: Any) -> Any:
        key = function, self._node(left), self._node(right)
        if (node := self._nodes.get(key)) is None:
            self.values.append(function(self.values[key[1]], self.values[key[2]]))
            node = self._nodes[key] = len(self.values) - 1
            self._steps.append((node, *key))
        return Size(self, node)

    def guard(self, node: int) -> Any:
        """Return the value of a node, and require it to stay the same."""
        if self._guards is None:
            raise RuntimeError("a symbolic size has outlived the recording of its program")
        value = self._guards[node] = self.values[node]
        return value

    def _node(self, operand: Any) -> int:
        if type(operand) is Size:
            return operand.node
        key = type(operand), operand
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = len(self.values)
            self.values.append(operand)
        return node


def _arithmetic(function: Function, identity: int | None = None, reflected: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            value = self.trace.guard(self.node)
            return function(other, value) if reflected else function(value, other)
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        if isinstance(other, int) and other == identity and isinstance(self.value, int):
            return self
        if isinstance(other, int) and other == 0 and function is operator.mul:
            return 0 * self.value
        left, right = (other, self) if reflected else (self, other)
        return self.trace.apply(function, left, right)

    return method


def _comparison(function: Function) -> Any:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return function(self.trace.guard(self.node), other)
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        if type(other) is Size and other.node == self.node:
            return function(0, 0)
        return self.trace.guard(self.trace.apply(function, self, other).node)

    return method


class Size:
    """A number that follows from the input sizes: an int, or a float after a true division."""

    __slots__ = ("node", "trace")
    __array_ufunc__ = None  # NumPy then leaves its operators to the methods below.

    def __init__(self, trace: SizeTrace, node: int) -> None:
        self.trace, self.node = trace, node

    @property
    def value(self) -> Any:
        """The present value, with no guard."""
        return self.trace.values[self.node]

    __add__ = __radd__ = _arithmetic(operator.add, 0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, 1)
    __sub__ = _arithmetic(operator.sub, 0)
    __rsub__ = _arithmetic(operator.sub, reflected=True)
    __floordiv__ = _arithmetic(operator.floordiv, 1)
    __rfloordiv__ = _arithmetic(operator.floordiv, reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True)
    __mod__ = _arithmetic(operator.mod)
    __rmod__ = _arithmetic(operator.mod, reflected=True)
    __pow__ = _arithmetic(operator.pow, 1)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __ceil__(self) -> Any:
        return -self.trace.apply(_floor, -self, 0)

    def __floor__(self) -> Any:
        return self.trace.apply(_floor, self, 0)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.value)

    def __index__(self) -> int:
        return operator.index(self.trace.guard(self.node))

    def __int__(self) -> int:
        return int(self.trace.guard(self.node))

    def __float__(self) -> float:
        return float(self.trace.guard(self.node))

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.array(self.trace.guard(self.node), dtype)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def __repr__(self) -> str:
        return repr(self.value)


_NUMBERS = (int, Size, float, np.number)


def _floor(number: float, _: object) -> int:
    return int(number // 1)


def derived(function: Function, left: Any, right: Any) -> Any:
    """Return `function(left, right)` with no guard, however the function branches."""
    if type(left) is Size:
        return left.trace.apply(function, left, right)
    if type(right) is Size:
        return right.trace.apply(function, left, right)
    return function(left, right)


def smaller(first: int, second: int) -> int:
    """`min`, without the guard that its comparison would add."""
    return cast(int, derived(min, first, second))


def larger(first: int, second: int) -> int:
    """`max`, without the guard that its comparison would add."""
    return cast(int, derived(max, first, second))


def concrete(thing: T) -> T:
    """Replace the sizes in tuples, partial functions and value objects by their present values."""
    given: Any = thing
    kind: Any = type(given)
    if kind is Size:
        given = given.trace.values[given.node]
    elif kind is tuple:
        given = tuple([x if type(x) is int else concrete(x) for x in given])
    elif kind is partial:
        keywords = {name: concrete(value) for name, value in given.keywords.items()}
        given = partial(given.func, *concrete(given.args), **keywords)
    elif names := _value_fields(kind):
        given = kind(**{name: concrete(getattr(given, name)) for name in names})
    return cast(T, given)


@cache
def _value_fields(kind: type) -> Sequence[str]:
    """Return the fields of a named tuple, or of a dataclass that is compared by value."""
    if is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        return [entry.name for entry in fields(kind)]
    return getattr(kind, "_fields", ())


def nodes_in(thing: object) -> Iterator[int]:
    """Yield the node of each size in `thing`, at any depth."""
    if type(thing) is Size:
        yield thing.node
    elif isinstance(thing, tuple | list):
        for item in thing:
            yield from nodes_in(item)
    elif isinstance(thing, dict):
        yield from nodes_in(tuple(thing.values()))
    elif isinstance(thing, partial):
        yield from nodes_in((thing.args, thing.keywords))
    elif is_dataclass(thing):
        yield from nodes_in([getattr(thing, entry.name) for entry in fields(thing)])
