"""The reduce primitive.

A kernel reduces one block of one axis. If there is more, it leaves partial results for another
round. That tree follows from the shape alone, and keeps long sums accurate.
"""

from dataclasses import dataclass
from math import inf, prod

from ...ir.formula import Formula
from ...ir.ops import Reduce, Reduction
from ...ir.sizes import larger, smaller
from ...ir.tensor import POSITIONS, Tensor
from ..codegen.blocks import (
    Block,
    BlockKernel,
    Spacing,
    Tiling,
    accesses_of,
    launch_blocks,
    named_operands,
)
from ..codegen.kernel import Arguments, Launch, even_block
from ..codegen.llvm_ir import Function, Variable, Vector
from ..codegen.loop_nest import ONCE, Axis, axes_of
from ..machine import Machine
from .maps import assign

_TARGET = "target0"
_MIN_ROWS, _MAX_ROWS = 32, 256
_BLOCK = 4096


@dataclass(frozen=True)
class ReduceKernel(BlockKernel):
    reduction: Reduction
    along_columns: bool

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        with self.blocks(code, arguments) as block:
            reduce = self._reduce_columns if self.along_columns else self._reduce_rows
            reduce(code, block, machine.lanes)

    def _reduce_rows(self, code: Function, block: Block, width: int) -> None:
        # Several vectors at once use whole cache lines, and hide the latency of each sum.
        count = len(self.outputs)
        is_strided = any(access.spacing is Spacing.STRIDED for access in self.accesses[:-count])
        unrolled = [] if is_strided else block.spans((4 if count <= 2 else 2) * width)[:1]
        rest = block.overlapping_spans(width, unrolled[0][1] if unrolled else 0)
        for start, stop, lanes in (*unrolled, *rest):
            with code.loop(start, stop, lanes) as nominal:
                column = block.overlapped(nominal, lanes)
                totals = [Variable(self._identity(code, lanes)) for _ in self.outputs]
                best_row = Variable(code.constant(0, lanes, "i32"))
                with code.loop(0, block.rows) as row:
                    if count > 1:  # A single sum is fast enough without prefetching.
                        block.prefetch(row, column, lanes)
                    for total, value in zip(
                        totals, block.evaluate(row, column, lanes), strict=True
                    ):
                        best_row.value = row.splat(lanes).where(value > total.value, best_row.value)
                        total.value = self._combine(total.value, value)
                results = [best_row] if self.reduction is Reduction.ARGMAX else totals
                block.store(0, column, [result.value for result in results])

    def _reduce_columns(self, code: Function, block: Block, width: int) -> None:
        with code.loop(0, block.rows) as row:
            results = [self._identity(code, width) for _ in self.outputs]
            for start, stop, lanes in block.spans(width):
                totals = [Variable(self._reduced_to(result, lanes)) for result in results]
                with code.loop(start, stop, lanes) as column:
                    for total, value in zip(
                        totals, block.evaluate(row, column, lanes), strict=True
                    ):
                        total.value = self._combine(total.value, value)
                results = [total.value for total in totals]
            block.store(row, 0, results)

    def _identity(self, code: Function, lanes: int) -> Vector:
        return code.constant(0 if self.reduction is Reduction.SUM else -inf, lanes)

    def _combine(self, total: Vector, value: Vector) -> Vector:
        if self.reduction is Reduction.SUM:
            # A total is never -0. Told so, LLVM turns a sum of `where(c, x, 0)` into a masked add.
            return total.binary("fadd nsz", value)
        return value.where(value > total, total)

    def _reduced_to(self, vector: Vector, lanes: int) -> Vector:
        while (half := vector.lanes // 2) >= lanes:
            vector = self._combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
        return vector


def sum_partials(target: Tensor, partials: Tensor) -> list[Launch]:
    """Sum the partial results along axis 0 of `partials`, in order."""
    first = partials[0]
    if target.is_dense(first.order):
        return lower_reduce(Reduce(target[None], Reduction.SUM, partials, (0,)))
    if type(partials.shape[0]) is int and partials.shape[0] == 1:
        return [assign(target, first)]
    # A map transposes far faster than a reduction does.
    sums = Tensor.dense(target.shape, order=first.order)
    return [*sum_partials(sums, partials), assign(target, sums)]


def lower_reduce(op: Reduce, *others: Reduce) -> list[Launch]:
    """`op.target` must be dense, in any order. `others` differ from `op` in their values alone."""
    parts = op, *others
    formula = Formula.of([part.value for part in parts], op.shape)
    spread = [0 if axis in op.axes else stride for axis, stride in enumerate(op.target.strides)]
    tensors = named_operands(formula, [part.target.view(op.shape, spread) for part in parts])
    axes = axes_of(tensors, _loop_order(op))
    kept = [axis for axis in axes if axis[_TARGET]] or [ONCE]
    reduced = [axis for axis in axes if not axis[_TARGET]] or [ONCE]

    is_fastest = bool(axes) and axes[-1] is reduced[-1]
    is_long = reduced[-1].extent >= 8 or reduced[-1].is_batch or op.target.size == 1
    along_columns = is_fastest and is_long and op.reduction is not Reduction.ARGMAX
    if along_columns:
        rows, columns = kept.pop(), reduced.pop()
        column_block = even_block(columns.extent, _BLOCK, 16)
        row_block = even_block(rows.extent, _BLOCK // column_block)
        kept.append(rows.blocks(row_block, row=row_block))
        reduced.append(columns.blocks(column_block, column=column_block))
    else:
        reduced.sort(key=lambda axis: axis.extent)
        rows, columns = reduced.pop(), kept.pop()
        # Take few long rows at a time, so that a block is contiguous in memory.
        limit = smaller(larger(2 * _BLOCK // columns.extent, _MIN_ROWS), _MAX_ROWS)
        whole = op.reduction is Reduction.ARGMAX
        row_block = rows.extent if whole else even_block(rows.extent, limit)
        column_block = even_block(
            columns.extent, larger(64, 2 * _BLOCK * len(parts) // row_block), 64
        )
        kept.append(columns.blocks(column_block, column=column_block))
        reduced.append(rows.blocks(row_block, row=row_block))

    later: list[Launch] = []
    if (count := prod(axis.extent for axis in reduced)) > 1:
        names = [f"target{number}" for number in range(len(parts))]
        for name, part in zip(names, parts, strict=True):
            tensors[name], launches = _next_round(part, count)
            later += launches
        reduced = _numbering_partials(reduced, op.target.size, names)
    accesses = accesses_of(tensors, columns)
    kernel = ReduceKernel(
        formula.instructions, formula.outputs, accesses, op.reduction, along_columns
    )
    tiling = Tiling([*reduced, *kept], rows, columns, row_block, column_block)
    return [launch_blocks(kernel, formula, tensors, tiling), *later]


def _loop_order(op: Reduce) -> list[int]:
    """Return the axes in the memory order of the operand that has the most to read.

    A kept axis over which that operand is broadcast loops around the two fastest, so that each
    block is read again while it is in the cache.
    """
    stored = [tensor for tensor in op.formula.operands if tensor.buffer is not POSITIONS]
    leading = max(stored, key=lambda tensor: tensor.reach, default=Tensor.dense(op.shape))
    order = list(leading.order)
    repeated = [a for a in order if leading.strides[a] == 0 and a not in op.axes]
    others = [axis for axis in order if axis not in repeated]
    return order if len(others) < 3 else [*others[:-2], *repeated, *others[-2:]]


def _next_round(op: Reduce, count: int) -> tuple[Tensor, list[Launch]]:
    partials = Tensor.dense((count, op.target.size))
    target = op.target.view((1, op.target.size), (op.target.size, 1))
    return partials, lower_reduce(Reduce(target, op.reduction, partials, (0,)))


def _numbering_partials(reduced: list[Axis], size: int, targets: list[str]) -> list[Axis]:
    """Return the same loops, with each iteration writing a new row of `size` partial results."""
    numbered = []
    for axis in reversed(reduced):
        numbered.append(Axis(axis.extent, {**axis.strides, **dict.fromkeys(targets, size)}))
        size *= axis.extent
    return numbered[::-1]
