"""Turns primitives into launches of generated kernels, and lists of those into one native call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend import Backend
from ..ir import ops
from ..ir.loop import Loop
from ..ir.tensor import Tensor
from .codegen.kernel import Argument, Kernel, Launch
from .kernels import conv_depthwise, conv_direct
from .kernels.maps import lower_map
from .kernels.matmul import lower_matmul
from .kernels.pooling import lower_pooling
from .kernels.reductions import lower_reduce
from .kernels.scatter import lower_scatter_add
from .machine import default_threads, host_machine
from .runtime.compiler import compiler_for
from .runtime.memory import aligned_zeros
from .runtime.thread_pool import pool_for
from .winograd import lowering as winograd
from .winograd import staged as winograd_stages


class _Jobs(NamedTuple):
    table: NDArray[np.int64]  # for each launch: its kernel, its block of arguments, its tasks
    blocks: NDArray[np.int64]
    scratch: int


class CpuBackend(Backend):
    name = "cpu"
    joins_sums = True

    def __init__(self, threads: int | None = None, lanes: int | None = None) -> None:
        self.threads = threads or default_threads()
        self.machine = replace(host_machine(lanes), threads=self.threads)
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
            case ops.Sums():
                return lower_reduce(*op.parts)
            case ops.Convolve():
                return list(self._method(op, op.x.shape[0]).lower_convolve(op, self.machine))
            case ops.ConvolveGradients():
                method = self._method(op, op.dy.shape[0])
                if op.geometry.is_deconvolution and method in (winograd, winograd_stages):
                    # Only the forward kernels keep each value inside its own windows.
                    convolution, flipping = winograd.as_convolution(op)
                    return [*flipping, *self.lower(convolution)]
                return list(method.lower_gradients(op, self.machine))
            case ops.Pool() | ops.PoolGradient():
                return [lower_pooling(op, self.machine)]
            case ops.ScatterAdd():
                return lower_scatter_add(op)
        return [op]

    def prepare(self, ops: Sequence[ops.Op]) -> Callable[[], None]:
        parts = [self._jobs(op) for op in ops]
        table = np.concatenate([part.table for part in parts])
        scratch = max(part.scratch for part in parts)
        pool = pool_for(self.compiler, self.threads)
        # The table holds bare addresses, so the function keeps what they point to alive.
        pointed_to = (ops, parts, [t.buffer.memory for op in ops for t in op.reads])
        return lambda _alive=pointed_to: pool.run(table, scratch)  # type: ignore[misc]

    def _method(self, op: ops.Convolve | ops.ConvolveGradients, batch: int) -> ModuleType:
        if conv_depthwise.suits(op.weights, op.geometry):
            return conv_depthwise
        if not winograd.suits(batch, op.weights, op.geometry, self.machine):
            return conv_direct
        is_wide = winograd_stages.suits(batch, op.weights, op.geometry, self.machine)
        return winograd_stages if is_wide else winograd

    def _jobs(self, op: ops.Op) -> _Jobs:
        if isinstance(op, Launch):
            block = np.array([self._word(argument) for argument in op.arguments.values()], np.int64)
            address = self.compiler.address(op.kernel, [*op.arguments])
            return _Jobs(np.array([(address, block.ctypes.data, op.tasks)]), block, op.scratch)
        assert isinstance(op, Loop)
        # Each turn moves the addresses in a block as far as the first does, and nothing else.
        early = [[self._jobs(launch) for launch in op.body] for _ in op.each_turn(2)]
        first, second = (np.concatenate([job.blocks for job in early[n]]) for n in (0, -1))
        blocks = first + np.arange(op.steps)[:, None] * (second - first)
        starts = np.cumsum([0, *(job.blocks.nbytes for job in early[0][:-1])])
        table = np.tile(np.concatenate([job.table for job in early[0]]), (op.steps, 1))
        rows = blocks.ctypes.data + np.arange(op.steps)[:, None] * first.nbytes
        table[:, 1] = (rows + starts).ravel()
        return _Jobs(table, blocks, max(job.scratch for job in early[0]))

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
