"""Expressions as straight-line code: the form that back ends evaluate or print."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .expr import Apply, Constant, Expr, Kind, Shape
from .tensor import POSITIONS, Tensor


class Step(NamedTuple):
    """One value: `function` of the earlier steps `arguments`.

    Beside the functions of expr.py there are these, which take `literal` as a number in a list:
      load      the element of operand `literal`
      position  that element's offset in its buffer (the operand has no memory)
      gather    what lies `arguments[0]` elements past that element
      constant  constant `literal`
      result    in an epilogue, what the operation has just computed
    """

    function: str
    kind: Kind
    arguments: tuple[int, ...] = ()
    literal: int = 0


@dataclass(frozen=True)
class Formula:
    """`steps` and `outputs` define a kernel; `operands` and `constants` are its arguments."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    operands: tuple[Tensor, ...]  # each broadcast to the shape that is iterated over
    constants: tuple[float, ...]

    @staticmethod
    def of(values: Sequence[Expr], shape: Shape, result: Tensor | None = None) -> Formula:
        steps: list[Step] = []
        operands: dict[Tensor, int] = {}
        constants: list[float] = []
        numbers: dict[Expr, int] = {}

        def operand(tensor: Expr) -> int:
            assert isinstance(tensor, Tensor)
            return operands.setdefault(tensor, len(operands))

        def step(node: Expr) -> Step:
            if isinstance(node, Constant):
                constants.append(node.value)
                return Step("constant", node.kind, literal=len(constants) - 1)
            if isinstance(node, Tensor):
                if node == result:
                    return Step("result", node.kind)
                function = "position" if node.buffer is POSITIONS else "load"
                return Step(function, node.kind, literal=operand(node))
            assert isinstance(node, Apply)
            if node.function == "gather":
                start, distance = node.arguments
                return Step("gather", node.kind, (number(distance),), operand(start))
            return Step(node.function, node.kind, tuple(map(number, node.arguments)), node.literal)

        def number(node: Expr) -> int:
            if node not in numbers:
                steps.append(step(node))
                numbers[node] = len(steps) - 1
            return numbers[node]

        outputs = tuple(map(number, values))
        broadcast = tuple(tensor.broadcast_to(shape) for tensor in operands)
        return Formula(tuple(steps), outputs, broadcast, tuple(constants))


def nodes(values: Sequence[Expr]) -> Iterator[Expr]:
    """Each distinct node, once."""
    seen: set[Expr] = set()
    pending = list(reversed(values))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if isinstance(node, Apply):
                pending.extend(reversed(node.arguments))


def tensors(values: Sequence[Expr]) -> list[Tensor]:
    return [node for node in nodes(values) if isinstance(node, Tensor)]


def gathered(values: Sequence[Expr]) -> list[Tensor]:
    """The tensors that are read at computed places, and so past what their views show."""
    gathers = [n for n in nodes(values) if isinstance(n, Apply) and n.function == "gather"]
    return tensors([node.arguments[0] for node in gathers])


def substitute(values: Sequence[Expr], change: Callable[[Tensor], Expr]) -> tuple[Expr, ...]:
    """The expressions with `change` applied to each tensor. It must keep shapes and kinds."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            if isinstance(node, Apply):
                done[node] = replace(node, arguments=tuple(map(visit, node.arguments)))
            else:
                done[node] = change(node) if isinstance(node, Tensor) else node
        return done[node]

    return tuple(map(visit, values))
