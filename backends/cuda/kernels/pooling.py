"""Pool and its gradient: a thread for each element of the target. See pool.cuh."""

from ...ir.ops import Pool, PoolGradient, Pooling
from ..codegen.formulas import define_epilogue
from ..codegen.index_space import divisor
from ..codegen.kernel import Kernel, Launch, Pointer, Struct
from ..codegen.windows import at_least_planar


def launch_forward(op: Pool) -> Launch:
    kernel = _start("pool", op)
    kernel.declare("x", op.x)
    if op.method is Pooling.AVERAGE:
        kernel.write("average_pool(thread_number(block), pooling, x, store);")
    elif op.argmax_indices is None:
        kernel.write("max_pool(thread_number(block), pooling, x, nullptr, store);")
    else:
        kernel.declare("argmax_indices", Pointer(op.argmax_indices, writable=True))
        kernel.write("max_pool(thread_number(block), pooling, x, argmax_indices, store);")
    return kernel.launch_for_each(op.target.size)


def launch_gradient(op: PoolGradient) -> Launch:
    kernel = _start("pool_gradient", op)
    kernel.declare("dy", op.dy)
    if op.argmax_indices is None:
        kernel.write("average_pool_gradient(thread_number(block), pooling, dy, store);")
    else:
        kernel.declare("argmax_indices", op.argmax_indices)
        kernel.write("max_pool_gradient(thread_number(block), pooling, dy, argmax_indices, store);")
    return kernel.launch_for_each(op.target.size)


def _start(name: str, op: Pool | PoolGradient) -> Kernel:
    """Return a kernel in which `pooling` and `store(pixel, channel, result)` are declared."""
    kernel = Kernel(name, "pool.cuh")
    window = at_least_planar(op.window)
    pooling = Struct(
        f"Pooling<{window.rank}>",
        count=op.target.size,
        channels=divisor(op.target.shape[1]),
        input=[divisor(size) for size in window.input],
        output=[divisor(size) for size in window.output],
        stride=[divisor(stride) for stride in window.stride],
        kernel=window.kernel,
        pad=window.pad,
    )
    kernel.declare("pooling", pooling)
    kernel.declare("target", Pointer(op.target, writable=True))
    define_epilogue(kernel, op.epilogue)
    kernel.define(
        "store",
        "int pixel, int channel, float result",
        ["target[thread_number(block)] = epilogue(result, pixel, channel);"],
    )
    return kernel
