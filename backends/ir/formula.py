"""Expressions as straight-line code: the form that back ends evaluate or print."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .expr import Apply, Constant, Expr, Kind, Shape
from .tensor import POSITIONS, Tensor


class Instruction(NamedTuple):
    """Computes one value: `function` of the earlier instructions numbered `arguments`.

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


@dataclass(slots=True)
class Formula:
    """`instructions` and `outputs` define a kernel; `operands` and `constants` are passed in."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    operands: tuple[Tensor, ...]  # each broadcast to the shape that is iterated over
    constants: tuple[float, ...]

    @staticmethod
    def of(values: Sequence[Expr], shape: Shape, result: Tensor | None = None) -> Formula:
        builder = _Builder(result)
        outputs = tuple(map(builder.number, values))
        broadcast = tuple(tensor.broadcast_to(shape) for tensor in builder.operands)
        return Formula(tuple(builder.instructions), outputs, broadcast, tuple(builder.constants))


class _Builder:
    def __init__(self, result: Tensor | None) -> None:
        self.instructions: list[Instruction] = []
        self.operands: dict[Tensor, int] = {}
        self.constants: list[float] = []
        self._numbers: dict[Expr, int] = {}
        self._result = result

    def number(self, node: Expr) -> int:
        """Return the number of the step that computes `node`, adding it if it is new."""
        if (number := self._numbers.get(node)) is None:
            self.instructions.append(self._instruction(node))
            number = self._numbers[node] = len(self.instructions) - 1
        return number

    def _operand(self, tensor: Expr) -> int:
        assert isinstance(tensor, Tensor)
        return self.operands.setdefault(tensor, len(self.operands))

    def _instruction(self, node: Expr) -> Instruction:
        if isinstance(node, Constant):
            self.constants.append(node.value)
            return Instruction("constant", node.kind, literal=len(self.constants) - 1)
        if isinstance(node, Tensor):
            if node == self._result:
                return Instruction("result", node.kind)
            function = "position" if node.buffer is POSITIONS else "load"
            return Instruction(function, node.kind, literal=self._operand(node))
        assert isinstance(node, Apply)
        if node.function == "gather":
            start, distance = node.arguments
            return Instruction("gather", node.kind, (self.number(distance),), self._operand(start))
        return Instruction(
            node.function, node.kind, tuple(map(self.number, node.arguments)), node.literal
        )


def nodes(values: Sequence[Expr]) -> list[Expr]:
    """Return each distinct node once, in depth-first order."""
    seen: dict[Expr, None] = {}
    pending = list(values)[::-1]
    while pending:
        node = pending.pop()
        if type(node) is not Apply:
            seen[node] = None
        elif node not in seen:
            seen[node] = None
            pending += node.arguments[::-1]
    return list(seen)


def tensors(values: Sequence[Expr]) -> list[Tensor]:
    return [node for node in nodes(values) if type(node) is Tensor]


def gathered(values: Sequence[Expr]) -> list[Tensor]:
    """Return the tensors that are read at computed indices, and so outside their views."""
    gathers = [n for n in nodes(values) if isinstance(n, Apply) and n.function == "gather"]
    return tensors([node.arguments[0] for node in gathers])


def substitute(values: Sequence[Expr], change: Callable[[Tensor], Expr]) -> tuple[Expr, ...]:
    """Return the expressions with `change` applied to each tensor. It keeps shapes and kinds."""
    done: dict[Expr, Expr] = {}
    return tuple(_substituted(value, change, done) for value in values)


def _substituted(node: Expr, change: Callable[[Tensor], Expr], done: dict[Expr, Expr]) -> Expr:
    # This is no closure, since a recursive one is a cycle, which would keep the buffers alive.
    if (result := done.get(node)) is None:
        if isinstance(node, Apply):
            arguments = tuple([_substituted(each, change, done) for each in node.arguments])
            result = Apply(node.function, arguments, node.result, node.shape, node.literal)
        else:
            result = change(node) if isinstance(node, Tensor) else node
        done[node] = result
    return result
