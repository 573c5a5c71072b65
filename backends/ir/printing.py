"""Programs and plans as text, a line for each operation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from .expr import Apply, Constant, Expr
from .formula import nodes
from .loop import Loop
from .ops import Fusable, Map, Mark, Op, Reduce, Sums
from .sizes import concrete
from .tensor import POSITIONS, Buffer, DType, Tensor

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<"}
_MAX_NODES = 32  # A longer formula, such as a random number's, is only counted.


def format_ops(ops: Sequence[Op]) -> str:
    """Temporaries are called t0, t1 and so on, and persistent buffers p0, p1 and so on."""
    printer = _Printer()
    return "\n".join(line for op in ops for line in printer.lines(op))


def format_lowered(ops: Iterable[tuple[Op, Sequence[Op]]]) -> str:
    """Format each fused operation, followed by the kernels that the back end launches for it."""
    printer, lines = _Printer(), list[str]()
    for op, parts in ops:
        lines += printer.lines(op)
        if names := [part.title for part in parts if part is not op]:
            lines.append(f"    launches {', '.join(names)}")
    return "\n".join(lines)


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[bool, dict[Buffer, int]] = {False: {}, True: {}}

    def lines(self, op: Op) -> Iterator[str]:
        if isinstance(op, Mark):
            yield f"# {op.label}"
        elif isinstance(op, Loop):
            yield f"repeat {op.steps} times:"
            yield from (f"    {line}" for inner in op.body for line in self.lines(inner))
        elif isinstance(op, Sums):
            yield " and ".join(line for part in op.parts for line in self.lines(part))
        else:
            right = self._right_side(op)
            targets = ", ".join(f"{self._name(x)}{list(x.shape)}" for x in op.writes)
            yield f"{targets} = {right}" if targets else right

    def _right_side(self, op: Op) -> str:
        if isinstance(op, Map):
            return ", ".join(map(self._formula, op.values))
        if isinstance(op, Reduce):
            return f"{op.reduction.value}({self._formula(op.value)}, axes={list(op.axes)})"
        epilogue = op.epilogue if isinstance(op, Fusable) else None
        operands = op.reads[len(epilogue.operands) :] if epilogue else op.reads
        call = f"{op.title}({', '.join(map(self._name, operands))})"
        if epilogue is None:
            return call
        return f"{self._formula(epilogue.value)} with {self._name(epilogue.result)} = {call}"

    def _formula(self, value: Expr) -> str:
        parts = nodes([value])
        if len(parts) <= _MAX_NODES:
            return self._expression(value)
        operands = ", ".join(self._name(x) for x in parts if isinstance(x, Tensor))
        return f"formula_of_{len(parts)}_steps({operands})"

    def _expression(self, value: Expr) -> str:
        if isinstance(value, Tensor):
            return self._name(value)
        if isinstance(value, Constant):
            return f"{value.value:g}"
        assert isinstance(value, Apply)
        arguments = [self._expression(argument) for argument in value.arguments]
        if value.function in _OPERATORS:
            return "(" + f" {_OPERATORS[value.function]} ".join(arguments) + ")"
        return f"{value.function}({', '.join(arguments)})"

    def _name(self, tensor: Tensor) -> str:
        if tensor.buffer is POSITIONS:
            return "position"
        numbers = self._numbers[tensor.buffer.persistent]
        number = numbers.setdefault(tensor.buffer, len(numbers))
        name = f"p{number}" if tensor.buffer.persistent else f"t{number}"
        if tensor.buffer.dtype is DType.BFLOAT16:
            name += ":bf16"
        return f"{name}@{tensor.offset}" if concrete(tensor.offset) else name
