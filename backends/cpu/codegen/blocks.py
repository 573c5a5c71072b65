"""Evaluates a formula over a block of rows and columns, for the map and reduce kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from ...ir.formula import Formula, Instruction
from ...ir.sizes import larger, smaller
from ...ir.tensor import POSITIONS, DType, Tensor
from .interleave import deinterleave, interleave, transposed
from .kernel import Argument, Arguments, Kernel, Launch
from .llvm_ir import BFLOAT16, Function, Index, Int, Pointer, Vector
from .loop_nest import Axis, LoopNest, iterate_nest
from .vector_math import constant_arguments, evaluate

_TASK_WORK = 1 << 16  # instructions times elements
_MAX_INTERLEAVED = 8
_ELEMENTS = {DType.REAL: "float", DType.BFLOAT16: BFLOAT16, DType.INT: "i32", DType.BYTE: "i8"}


class Spacing(Enum):
    """How far apart the columns of an operand are."""

    SAME = 0
    NEXT = 1
    STRIDED = 2


class Access(NamedTuple):
    name: str
    element: str | None  # None for positions, which have no memory
    spacing: Spacing
    # The views that are interleaved in one contiguous range of memory, in their order there. They
    # are loaded and stored together, which is far faster than lane by lane.
    interleaved: tuple[str, ...] = ()


@dataclass(frozen=True)
class BlockKernel(Kernel):
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    accesses: tuple[Access, ...]  # the formula's operands, then the targets

    @contextmanager
    def blocks(self, code: Function, arguments: Arguments) -> Iterator[Block]:
        names = [access.name for access in self.accesses]
        with iterate_nest(code, arguments, [*names, "row", "column"]) as offsets:
            yield Block(self, arguments, offsets)


class Block:
    """Generates the code for one block of a BlockKernel's loop nest."""

    def __init__(self, kernel: BlockKernel, arguments: Arguments, offsets: dict[str, Int]) -> None:
        self._kernel, self._arguments, self._offsets = kernel, arguments, offsets
        self.rows = (arguments["rows"] - offsets["row"]).at_most(arguments["row_block"])
        self.columns = (arguments["columns"] - offsets["column"]).at_most(arguments["column_block"])

    def spans(self, *widths: int) -> list[tuple[Index, Index, int]]:
        """Return (start, stop, width) for ever narrower column loops, down to one lane."""
        stops = [self.columns // lanes * lanes for lanes in (*widths, 1)]
        return list(zip([0, *stops], stops, (*widths, 1), strict=False))

    def overlapping_spans(self, widest: int, start: Index = 0) -> list[tuple[Index, Index, int]]:
        """Return (start, stop, width) for loops of which only the widest that fits has any work.

        Its last vector overlaps the one before it: take each column from `overlapped`.
        """
        widths, spans = sorted({widest, min(widest, 4), 1}, reverse=True), []
        for wider, lanes in zip([None, *widths], widths, strict=False):
            fits = self.columns >= lanes
            fits = fits if wider is None else fits & (self.columns < wider)
            spans.append((start, fits.select(self.columns, self.columns * 0), lanes))
        return list(spans)

    def overlapped(self, column: Int, lanes: int) -> Int:
        return column.at_most(self.columns - lanes)

    def transposed(self, access: Access, step: int, row: Int, column: Int, lanes: int) -> Pointer:
        """Copy a square of an operand whose rows are `step` apart to the stack, row by row."""
        start = self._pointer(access, self._offset(access, row, column))
        length, columns = ((self.rows - row).at_most(lanes) - 1) * step + 1, []
        for _ in range(lanes):
            run = [(start + n * lanes).load(lanes, length - n * lanes) for n in range(step)]
            columns.append(run[0].pick(range(0, step * lanes, step), run[-1]))
            start = (start + self._stride(access)).opaque()
        square = row.code.stack("float", lanes * lanes)
        for number, vector in enumerate(transposed(columns)):
            (square + number * lanes).store(vector)
        return square

    def evaluate(
        self, row: Index, column: Index, lanes: int, staged: Mapping[str, Pointer] | None = None
    ) -> list[Vector]:
        """Return the outputs. `staged` gives other places from which to load some operands."""

        def read(instruction: Instruction, distance: Vector | None = None) -> Vector:
            access = self._kernel.accesses[instruction.literal]
            if staged and access.name in staged and instruction.function == "load":
                return staged[access.name].load(lanes)
            offset, stride = self._offset(access, row, column), self._stride(access)
            if access.element is None:
                steps = offset.code.iota(lanes) * offset.code.integer(stride).splat(lanes)
                return (self._arguments[access.name] + offset).splat(lanes) + steps
            start = self._pointer(access, offset)
            if distance is not None:
                vector = start.gather([distance.index(i) + stride * i for i in range(lanes)])
            elif count := len(access.interleaved):
                run = self._run(access, row, column)
                views = deinterleave([(run + n * lanes).load(lanes) for n in range(count)])
                vector = views[access.interleaved.index(access.name)]
            elif access.spacing is Spacing.STRIDED:
                vector = start.gather([stride * lane for lane in range(lanes)])
            else:
                vector = start.load(lanes) if stride else start.broadcast(lanes)
            return vector.convert("zext", "i32") if vector.element == "i8" else vector

        values = evaluate(self._kernel.instructions, self._arguments, lanes, read)
        return [values[number] for number in self._kernel.outputs]

    def prefetch(self, row: Int, column: Int, lanes: int) -> None:
        """Prefetch the next block of rows in memory order, while this one is read by columns."""
        read = column * self.rows + row * lanes
        for access in self._kernel.accesses[: -len(self._kernel.outputs)]:
            if access.spacing is Spacing.NEXT and access.element:
                moves = self._arguments[f"{access.name}_row"].at_most(1)
                start = self._pointer(access, self._offset(access, self.rows, read * moves))
                for line in range(0, lanes, 16):
                    (start + line).prefetch()

    def store(self, row: Index, column: Index, vectors: Sequence[Vector]) -> None:
        targets = self._kernel.accesses[-len(vectors) :]
        named = {access.name: vector for access, vector in zip(targets, vectors, strict=True)}
        for access, vector in zip(targets, vectors, strict=True):
            start = self._pointer(access, self._offset(access, row, column))
            if access.interleaved:
                if access.name == access.interleaved[0]:
                    for n, part in enumerate(
                        interleave([named[name] for name in access.interleaved])
                    ):
                        (start + n * part.lanes).store(part)
            elif access.spacing is Spacing.STRIDED:
                start.scatter([self._stride(access) * i for i in range(vector.lanes)], vector)
            else:
                start.store(vector)

    def _run(self, access: Access, row: Index, column: Index) -> Pointer:
        first = access._replace(name=access.interleaved[0])
        return self._pointer(first, self._offset(first, row, column))

    def _stride(self, access: Access) -> Index:
        if access.interleaved:
            return len(access.interleaved)
        if access.spacing is Spacing.STRIDED:
            return self._arguments[f"{access.name}_column"]
        return int(access.spacing.value)

    def _offset(self, access: Access, row: Index, column: Index) -> Int:
        start = self._offsets[access.name] + self._arguments[f"{access.name}_row"] * row
        return start + start.code.integer(column) * self._stride(access)

    def _pointer(self, access: Access, offset: Int) -> Pointer:
        assert access.element is not None
        return self._arguments.pointer(access.name, access.element) + offset


def named_operands(formula: Formula, targets: Sequence[Tensor]) -> dict[str, Tensor]:
    operands = {f"operand{number}": tensor for number, tensor in enumerate(formula.operands)}
    return operands | {f"target{number}": tensor for number, tensor in enumerate(targets)}


def accesses_of(tensors: Mapping[str, Tensor], columns: Axis) -> tuple[Access, ...]:
    return tuple(
        Access(
            name,
            None if tensor.buffer is POSITIONS else _ELEMENTS[tensor.buffer.dtype],
            {0: Spacing.SAME, 1: Spacing.NEXT}.get(columns[name], Spacing.STRIDED),
            _interleaved_views(name, tensors, columns[name]),
        )
        for name, tensor in tensors.items()
    )


def _interleaved_views(name: str, tensors: Mapping[str, Tensor], count: int) -> tuple[str, ...]:
    own = tensors[name]
    if not 1 < count <= _MAX_INTERLEAVED or own.buffer is POSITIONS:
        return ()
    by_offset = {
        tensor.offset: other
        for other, tensor in tensors.items()
        if other.startswith("target") == name.startswith("target")
        and tensor == replace(own, offset=tensor.offset)
    }
    if len(by_offset) != count:
        return ()
    offsets = [min(by_offset) + lane for lane in range(count)]
    is_whole = sorted(by_offset) == offsets and name in by_offset.values()
    return tuple(by_offset[offset] for offset in offsets) if is_whole else ()


@dataclass(slots=True)
class Tiling:
    """The blocks of a launch. `outer` loops over them, and sets the offsets "row" and "column"."""

    outer: Sequence[Axis]
    rows: Axis
    columns: Axis
    row_block: int
    column_block: int


def least_task(formula: Formula) -> int:
    """Return the fewest elements that are worth handing to another thread."""
    return _TASK_WORK // (len(formula.instructions) + 2)


def launch_blocks(
    kernel: BlockKernel, formula: Formula, tensors: Mapping[str, Tensor], tiling: Tiling
) -> Launch:
    rows, columns = tiling.rows, tiling.columns
    elements = smaller(rows.extent, tiling.row_block) * smaller(columns.extent, tiling.column_block)
    nest = LoopNest(tiling.outer, larger(1, least_task(formula) // elements))
    arguments: dict[str, Argument] = {
        **nest.arguments([*tensors, "row", "column"]),
        **constant_arguments(formula.constants),
        "rows": rows.extent,
        "columns": columns.extent,
        "row_block": tiling.row_block,
        "column_block": tiling.column_block,
    }
    for name, tensor in tensors.items():
        arguments[name] = tensor.offset if tensor.buffer is POSITIONS else tensor
        arguments[f"{name}_row"], arguments[f"{name}_column"] = rows[name], columns[name]
    return Launch(kernel, arguments, nest.tasks, [x for x in tensors if x.startswith("target")])
