"""ScatterAdd sorts the rows by index, and sums each run of one index. See scatter.cuh."""

from dataclasses import dataclass, field

from ...ir.expr import Constant
from ...ir.ops import WRITTEN, Map, Op, ScatterAdd
from ...ir.tensor import DType, Tensor
from ..codegen.formulas import epilogue_lanes
from ..codegen.index_space import divisor
from ..codegen.kernel import THREADS, Kernel, Launch, Pointer, Struct

_CHUNK = 64  # rows


@dataclass(frozen=True, eq=False)
class SortedScatter(ScatterAdd):
    """It writes only the target's rows that are named.

    Attributes:
        orders: Two lists of the rows, between which the merges alternate.
        chunks: A sum for each chunk of the sorted rows.
    """

    orders: Tensor = field(metadata=WRITTEN)
    chunks: Tensor = field(metadata=WRITTEN)


def lower(op: ScatterAdd) -> list[Op]:
    count, width = op.rows.shape
    orders, chunks = Tensor.dense((2, count), DType.INT), Tensor.dense((count // _CHUNK + 1, width))
    clear = Map((op.target,), (Constant(0.0),))
    return [clear, SortedScatter(op.target, op.rows, op.index, orders, chunks)]


def launches(op: SortedScatter) -> list[Launch]:
    count, width = op.rows.shape
    order, spare = op.orders[0], op.orders[1]
    kernel = _start("scatter_sort", op)
    kernel.declare("order", Pointer(order, writable=True))
    kernel.write("sort_block(block, count, indices, order);")
    # Few rows need no merge, but its kernel is compiled for when there are more.
    result, run = [kernel.launch_for_each(count), _merge(op, THREADS, order, spare, 0)], THREADS
    while run < count:
        result.append(_merge(op, run, order, spare, count))
        order, spare, run = spare, order, 2 * run

    lanes = epilogue_lanes(width, None, op.target, op.rows)
    kernel = _start_sum("scatter_chunks", op, order, lanes)
    kernel.declare("chunks", Pointer(op.chunks, writable=True, lanes=lanes))
    kernel.write(f"sum_chunks<{lanes}>(thread_number(block), sorted, chunks);")
    result.append(kernel.launch_for_each(count // _CHUNK * width // lanes))

    kernel = _start_sum("scatter_runs", op, order, lanes)
    kernel.declare("chunks", Pointer(op.chunks, lanes=lanes))
    kernel.declare("target", Pointer(op.target, writable=True, lanes=lanes))
    kernel.declare("height", op.target.shape[0])
    kernel.write(f"sum_runs<{lanes}>(thread_number(block), sorted, chunks, target, height);")
    return [*result, kernel.launch_for_each(count * width // lanes)]


def _start(name: str, op: SortedScatter) -> Kernel:
    kernel = Kernel(name, "scatter.cuh")
    kernel.declare("count", op.index.size)
    kernel.declare("indices", op.index)
    return kernel


def _merge(op: SortedScatter, run: int, order: Tensor, merged: Tensor, threads: int) -> Launch:
    kernel = _start("scatter_merge", op)
    kernel.declare("run", run)
    kernel.declare("order", order)
    kernel.declare("merged", Pointer(merged, writable=True))
    kernel.write("merge_runs(thread_number(block), count, run, indices, order, merged);")
    return kernel.launch_for_each(threads)


def _start_sum(name: str, op: SortedScatter, order: Tensor, lanes: int) -> Kernel:
    kernel = Kernel(name, "scatter.cuh")
    rows = Struct(
        f"SortedRows<{_CHUNK}>",
        rows=Pointer(op.rows, lanes=lanes),
        indices=op.index,
        order=order,
        count=op.index.size,
        width=divisor(op.rows.shape[1]),
    )
    kernel.declare("sorted", rows)
    return kernel
