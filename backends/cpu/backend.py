"""The CPU back end. It lowers primitives to kernel launches, and runs them in one native call."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from ..backend import Backend, Binding
from ..ir import ops
from ..ir.tensor import DType, Tensor
from .kernels import conv_depthwise, conv_direct, conv_sparse
from .kernels.maps import lower_map
from .kernels.matmul import lower_matmul
from .kernels.pooling import lower_pooling
from .kernels.reductions import lower_reduce
from .kernels.scatter import lower_scatter_add
from .machine import default_threads, host_machine
from .runtime.compiler import compiler_for
from .runtime.linking import Linker
from .runtime.memory import aligned_zeros
from .runtime.thread_pool import pool_for
from .winograd import lowering as winograd
from .winograd import staged as winograd_stages
from .winograd.rewrites import rewritten


class CpuBackend(Backend):
    name = "cpu"
    joins_sums = True
    binds_sizes = True

    def __init__(self, threads: int | None = None, lanes: int | None = None) -> None:
        self.threads = threads or default_threads()
        self.machine = replace(host_machine(lanes), threads=self.threads)
        self.compiler = compiler_for(self.machine)
        self.has_bfloat16 = self.machine.has_bfloat16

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
            case ops.Convolve() | ops.ConvolveGradients() if dense := rewritten(op, self.machine):
                return [part for each in dense for part in self.lower(each)]
            case ops.Convolve():
                return list(self._method(op, op.x.shape[0]).lower_convolve(op, self.machine))
            case ops.ConvolveGradients():
                return self._lower_gradients(op)
            case ops.Pool() | ops.PoolGradient():
                return [lower_pooling(op, self.machine)]
            case ops.ScatterAdd():
                return lower_scatter_add(op)
        return [op]

    def float32_tensors(self, op: ops.Op) -> Iterable[Tensor]:
        if not isinstance(op, ops.Map | ops.Reduce | ops.Fusable):
            return super().float32_tensors(op)
        if not isinstance(op, ops.ConvolveGradients) or op.geometry.is_deconvolution:
            return ()
        if conv_depthwise.is_applicable(op.weights, op.geometry, self.machine):
            return ()
        if winograd.is_applicable(op.dy.shape[0], op.weights, op.geometry, self.machine):
            return [] if op.target is None else [op.target]  # It adds up overlapping tiles there.
        return () if op.x is None or conv_direct.pairs_pixels(op) else op.activations

    def prepare(self, ops: Sequence[ops.Op]) -> Callable[[], None]:
        memory = {buffer: buffer.memory for op in ops for buffer in op.buffers}
        return self.link(ops, Binding(self.allocate(0), {}, memory, None))

    def link(self, ops: Sequence[ops.Op], binding: Binding) -> Callable[[], None]:
        jobs = Linker(self.compiler, binding).jobs(ops)
        pool = pool_for(self.compiler, self.threads)
        if self.threads > 1 and jobs.most_tasks > 1:
            return lambda: pool.run(jobs.table, jobs.scratch)
        address, count = jobs.table.ctypes.data, len(jobs.table)
        return lambda: pool.run_alone(address, count, jobs.scratch)

    def _lower_gradients(self, op: ops.ConvolveGradients) -> list[ops.Op]:
        method, machine = self._method(op, op.dy.shape[0]), self.machine
        is_winograd = method in (winograd, winograd_stages)
        if op.geometry.is_deconvolution and is_winograd:
            # Only the forward kernels keep each value inside its own windows.
            convolution, flipping = winograd.as_convolution(op)
            return [*flipping, *self.lower(convolution)]
        speed = 3 if is_winograd else 2 if op.operand_type is DType.BFLOAT16 else 1
        if conv_sparse.is_applicable(op, speed):
            return [*conv_sparse.lower_gradients(op, machine)]
        # The sparse kernel's vectors run along a filter, so they are full however few there are.
        is_narrow = op.weights.shape[0] <= conv_direct.FEW_OUTPUTS
        if is_narrow and conv_sparse.is_applicable(op, 2 / machine.lanes):
            return [
                *conv_sparse.lower_gradients(replace(op, target=None, epilogue=None), machine),
                *method.lower_gradients(replace(op, x=None, weight_gradient=None), machine),
            ]
        return list(method.lower_gradients(op, machine))

    def _method(self, op: ops.Convolve | ops.ConvolveGradients, batch: int) -> ModuleType:
        if conv_depthwise.is_applicable(op.weights, op.geometry, self.machine):
            return conv_depthwise
        if not winograd.is_applicable(batch, op.weights, op.geometry, self.machine):
            return conv_direct
        if op.operand_type is DType.BFLOAT16 and not winograd.beats_bfloat16(
            batch, op.weights, op.geometry, self.machine
        ):
            return conv_direct
        is_wide = winograd_stages.is_applicable(batch, op.weights, op.geometry, self.machine)
        return winograd_stages if is_wide else winograd
