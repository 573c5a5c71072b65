"""ScatterAdd as a gather: each target row finds the rows that add to it. See scatter.cuh."""

from ...ir.geometry import divide_up
from ...ir.ops import ScatterAdd
from ..codegen.kernel import Kernel, Launch, Pointer

_THREADS = 128


def launch(op: ScatterAdd) -> Launch:
    kernel = Kernel("scatter", "scatter.cuh", threads=_THREADS)
    count, width = op.rows.shape
    kernel.declare("target", Pointer(op.target, writable=True))
    kernel.declare("rows", op.rows)
    kernel.declare("indices", op.index)
    kernel.declare("count", count)
    kernel.declare("width", width)
    kernel.write(f"scatter_add<{_THREADS}>(target, rows, indices, count, width);")
    return kernel.launch(op.target.shape[0] * divide_up(width, _THREADS))
