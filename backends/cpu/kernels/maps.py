"""The map primitive."""

from dataclasses import dataclass

from ...ir.expr import Expr
from ...ir.ops import Map
from ...ir.sizes import larger, smaller
from ...ir.tensor import Tensor
from ..codegen.blocks import (
    Access,
    Block,
    BlockKernel,
    Spacing,
    Tiling,
    accesses_of,
    launch_blocks,
    least_task,
    named_operands,
)
from ..codegen.kernel import TASKS, Arguments, Launch, even_block
from ..codegen.llvm_ir import BFLOAT16, Function
from ..codegen.loop_nest import ONCE, axes_of
from ..machine import Machine

_BLOCK = 8192
# A transposing copy keeps a cache line open for each column.
_STRIDED_COLUMNS = 64
_MIN_TRANSPOSED = 5  # Fewer rows are quicker to load lane by lane.


@dataclass(frozen=True)
class MapKernel(BlockKernel):
    is_in_place: bool  # Then no column may be computed twice, so vectors cannot overlap.
    # The operands that are transposed in registers, each with the stride of its rows.
    transposed: tuple[tuple[Access, int], ...] = ()

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        with self.blocks(code, arguments) as block:
            if not self.transposed:
                self._by_rows(code, block, machine.lanes)
                return
            with code.when(block.columns >= machine.lanes):
                self._by_squares(code, block, machine.lanes)
            with code.when(block.columns < machine.lanes):
                self._by_rows(code, block, 4)

    def _by_rows(self, code: Function, block: Block, width: int) -> None:
        spans = (block.spans if self.is_in_place else block.overlapping_spans)(width)
        with code.loop(0, block.rows) as row:
            for start, stop, lanes in spans:
                with code.loop(start, stop, lanes) as nominal:
                    column = nominal if self.is_in_place else block.overlapped(nominal, lanes)
                    block.store(row, column, block.evaluate(row, column, lanes))

    def _by_squares(self, code: Function, block: Block, lanes: int) -> None:
        with code.loop(0, block.rows, lanes) as top, code.loop(0, block.columns, lanes) as nominal:
            column = block.overlapped(nominal, lanes)
            squares = {
                access.name: block.transposed(access, step, top, column, lanes)
                for access, step in self.transposed
            }
            with code.loop(0, (block.rows - top).at_most(lanes)) as row:
                staged = {name: square + row * lanes for name, square in squares.items()}
                block.store(top + row, column, block.evaluate(top + row, column, lanes, staged))


def assign(target: Tensor, value: Expr) -> Launch:
    return lower_map(Map((target,), (value,)))


def lower_map(op: Map) -> Launch:
    tensors = named_operands(op.formula, op.targets)
    axes = axes_of(tensors, op.targets[0].order) or [ONCE]
    # Three colour channels do not fill a vector; the pixels do.
    too_short = len(axes) > 1 and axes[-1].extent < 4 and not axes[-1].is_batch
    columns = axes.pop(-2 if too_short else -1)
    accesses = accesses_of(tensors, columns)
    strided = [
        a.name for a in accesses if a.spacing is Spacing.STRIDED and a.element and not a.interleaved
    ]
    if strided:  # the rows then run along that operand's memory
        axes.sort(key=lambda axis: (axis[strided[0]] != 0, -abs(axis[strided[0]])))
    rows = axes.pop() if axes else ONCE

    transposes = any(abs(columns[name]) >= 16 for name in strided)
    # A long formula is worth parallelising even over a small tensor, as in one step of an LSTM.
    block = smaller(_BLOCK, larger(op.targets[0].size // TASKS, max(least_task(op.formula), 16)))
    column_block = even_block(columns.extent, _STRIDED_COLUMNS if transposes else block, 16)
    row_block = even_block(
        rows.extent,
        larger(4, block // smaller(columns.extent, column_block)),
        16 if transposes else 1,
    )
    outer = [
        *axes,
        rows.blocks(row_block, row=row_block),
        columns.blocks(column_block, column=column_block),
    ]
    written = {target.buffer for target in op.targets}
    is_in_place = any(operand.buffer in written for operand in op.formula.operands)
    transposed = tuple(
        (access, step)
        for access in accesses[: len(op.formula.operands)]
        if access.name in strided and access.element in ("float", BFLOAT16)
        for step in (1, 2)
        if rows[access.name] == step and rows.extent >= _MIN_TRANSPOSED and not is_in_place
    )
    kernel = MapKernel(
        op.formula.instructions, op.formula.outputs, accesses, is_in_place, transposed[:2]
    )
    tiling = Tiling(outer, rows, columns, row_block, column_block)
    return launch_blocks(kernel, op.formula, tensors, tiling)
