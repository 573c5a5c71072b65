"""Pool and its gradient: a thread for a few channels of each pixel of the target. See pool.cuh."""

from ...ir.ops import Pool, PoolGradient, Pooling
from ..codegen.formulas import define_epilogue, epilogue_lanes
from ..codegen.index_space import divisor
from ..codegen.kernel import Kernel, Launch, Pointer, Struct
from ..codegen.windows import at_least_planar


def launch(op: Pool | PoolGradient) -> Launch:
    is_forward = isinstance(op, Pool)
    name, source = ("pool", op.x) if isinstance(op, Pool) else ("pool_gradient", op.dy)
    kernel, window = Kernel(name, "pool.cuh"), at_least_planar(op.window)
    indices = [] if op.argmax_indices is None else [op.argmax_indices]
    lanes = epilogue_lanes(op.target.shape[1], op.epilogue, op.target, source, *indices)
    pooling = Struct(
        f"Pooling<{window.rank}>",
        channels=divisor(op.target.shape[1]),
        input=[divisor(size) for size in window.input],
        output=[divisor(size) for size in window.output],
        stride=[divisor(stride) for stride in window.stride],
        kernel=window.kernel,
        pad=window.pad,
    )
    kernel.declare("count", op.target.size)
    arguments = [
        "index",
        kernel.declare("pooling", pooling),
        kernel.declare("source", Pointer(source, lanes=lanes)),
    ]
    if indices:
        pointer = Pointer(indices[0], writable=is_forward, lanes=lanes)
        arguments.append(kernel.declare("argmax_indices", pointer))
    elif op.method is Pooling.MAX:
        arguments.append("nullptr")
    kernel.declare("target", Pointer(op.target, writable=True, lanes=lanes))
    define_epilogue(kernel, op.epilogue, lanes)
    kernel.write(f"const int index = thread_number(block) * {lanes};")
    kernel.define(
        "finish",
        f"Vector<float, {lanes}> results, int pixel, int channel",
        ["store(target + index, epilogue(results, pixel, channel));"],
    )
    call = f"{op.method.value}_{name}<{lanes}>({', '.join(arguments)}, finish);"
    kernel.write("if (index < count) {", f"  {call}", "}")
    return kernel.launch_for_each(op.target.size // lanes)
