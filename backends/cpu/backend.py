"""Turns primitives into launches of generated kernels, and lists of those into one native call."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from .. import ops
from ..backend import Backend
from ..tensor import Tensor
from . import direct, winograd
from .compiler import compiler_for
from .kernel import Argument, Kernel, Launch
from .machine import default_threads, host_machine
from .maps import lower_map
from .matmul import lower_matmul
from .memory import aligned_zeros
from .pooling import lower_pooling
from .reductions import lower_reduce
from .scatter import lower_scatter_add
from .threads import pool_for


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, threads: int | None = None, lanes: int | None = None) -> None:
        self.threads = threads or default_threads()
        self.machine = host_machine(lanes)
        self.compiler = compiler_for(self.machine)

    def describe(self) -> str:
        return f"{self.machine.processor}, {self.machine.lanes} lanes, {self.threads} threads"

    def allocate(self, size: int) -> NDArray[np.uint8]:
        return aligned_zeros(size)

    def lower(self, op: ops.Op) -> Sequence[ops.Op]:
        match op:
            case ops.Map():
                return [lower_map(op)]
            case ops.Reduce():
                return lower_reduce(op)
            case ops.Matmul():
                return lower_matmul(op, self.machine)
            case ops.Convolve():
                suits = winograd.suits(op.x.shape[0], op.weights, op.geometry, self.machine)
                return list((winograd if suits else direct).lower_convolve(op, self.machine))
            case ops.ConvolveGradients():
                suits = winograd.suits(op.dy.shape[0], op.weights, op.geometry, self.machine)
                return list((winograd if suits else direct).lower_gradients(op, self.machine))
            case ops.Pool() | ops.PoolGradient():
                return [lower_pooling(op, self.machine)]
            case ops.ScatterAdd():
                return lower_scatter_add(op)
        return [op]

    def prepare(self, ops: Sequence[ops.Op]) -> Callable[[], None]:
        launches = [op for op in ops if isinstance(op, Launch)]
        blocks = [
            np.array([self._word(argument) for argument in launch.arguments.values()], np.int64)
            for launch in launches
        ]
        jobs = [
            (
                self.compiler.address(launch.kernel, [*launch.arguments]),
                block.ctypes.data,
                launch.tasks,
            )
            for launch, block in zip(launches, blocks, strict=True)
        ]
        table, scratch = np.array(jobs, np.int64), max(launch.scratch for launch in launches)
        pool = pool_for(self.compiler, self.threads)
        # The table holds bare addresses, so the function keeps what they point to alive.
        pointed_to = (launches, blocks, [t.buffer.memory for op in launches for t in op.reads])
        return lambda _alive=pointed_to: pool.run(table, scratch)  # type: ignore[misc]

    def _word(self, argument: Argument) -> int:
        match argument:
            case int():
                return argument
            case float():
                with np.errstate(over="ignore"):
                    return int(np.float32(argument).view(np.uint32))
            case Tensor():
                memory = argument.buffer.memory
                return int(memory.ctypes.data + argument.offset * memory.itemsize)
            case Kernel():
                return self.compiler.address(argument)
        return int(argument.ctypes.data)
