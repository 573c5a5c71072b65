"""The roofline model: the FLOPs and bytes of operations, and a device's peak rates."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from .backend import Backend
from .ir import ops
from .ir.loop import Loop
from .ir.program import Program
from .ir.tensor import Buffer, Tensor
from .lowering import PlanOptions
from .plan import Plan, Workspace

_FREE_INSTRUCTIONS = ("load", "constant", "position", "gather", "where")
_LONG_ENOUGH = 0.01  # seconds
_MAX_FLOATS = 1 << 26


def flops(op: ops.Op) -> int:
    """Count FLOPs by the definition: 2 for a multiply-add, and 1 for any other function."""
    match op:
        case ops.Convolve():
            return 2 * op.target.size * prod(op.weights.shape[1:])
        case ops.ConvolveGradients():
            return 2 * op.dy.size * prod(op.weights.shape[1:]) * len(op.writes)
        case ops.Matmul():
            return 2 * op.target.size * op.left.shape[1]
        case ops.Pool():
            return op.target.size * op.window.taps
        case ops.Map() | ops.Reduce():
            count = sum(each.function not in _FREE_INSTRUCTIONS for each in op.formula.instructions)
            if isinstance(op, ops.Reduce):
                count += 1
            return prod(op.shape) * count
        case Loop():
            return op.steps * sum(map(flops, op.body))
    return 0


def traffic(op: ops.Op, backend: Backend) -> int:
    """Return the bytes moved if each tensor is read or written once."""
    return sum(
        min(x.size, x.reach) * backend.dtype(x.buffer).itemsize
        for x in (*set(op.reads), *set(op.writes))
    )


@dataclass(frozen=True)
class Peaks:
    """A device's peak FLOP/s and bytes/s."""

    flops: float
    bytes: float

    @staticmethod
    def measure(backend: Backend) -> "Peaks":
        constants: set[Buffer] = set()

        def product(program: Program, size: int) -> float:
            rows, side = max(size >> 10, 1), 384
            left, right = (Tensor.dense((n, side), persistent=True) for n in (rows, side))
            constants.add(right.buffer)
            program.keep(program.matmul(left, right))
            return 2 * rows * side**2

        def copy(program: Program, size: int) -> float:
            values = Tensor.dense((size,), persistent=True)
            program.assign(values, values + 1)
            return 8 * size

        return Peaks(*(_rate(backend, record, constants) for record in (product, copy)))


def _rate(
    backend: Backend, record: Callable[[Program, int], float], constants: set[Buffer]
) -> float:
    """Measure a rate at the first size that is slow enough to hide caches and launch costs."""
    size = 1 << 14
    while True:
        program, laps = Program(), []
        work = record(program, size)
        plan = Plan(program, Workspace(backend), PlanOptions(constants=constants))
        for _ in range(4):
            start = time.perf_counter()
            plan.run()
            backend.synchronize()
            laps.append(time.perf_counter() - start)
        if min(laps) > _LONG_ENOUGH or size >= _MAX_FLOATS:
            return work / min(laps)
        size *= 4
