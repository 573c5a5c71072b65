"""Runs a few primitives on a back end, from NumPy arrays to NumPy arrays."""

import numpy as np

from cupresso.backends.ir.precision import Precision
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import DType, Tensor
from cupresso.backends.lowering import PlanOptions
from cupresso.backends.plan import Plan, Workspace

DTYPES = {"f": DType.REAL, "i": DType.INT, "u": DType.BYTE}


def variable(backend, array):
    """A persistent tensor with the contents of `array` and its order of axes in memory."""
    array = np.asarray(array)
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    tensor = Tensor.dense(array.shape, DTYPES[array.dtype.kind], order, persistent=True)
    backend.write(tensor, array)
    return tensor


def run(backend, build, *arrays, precision=Precision.FLOAT32):
    """The results of `build(ops, *tensors)`: an array, or a list if it returns several values."""
    ops = Program()
    built = build(ops, *(variable(backend, array) for array in arrays))
    several = isinstance(built, tuple | list)
    results = [ops.keep(value) for value in (built if several else [built])]
    workspace = Workspace(backend)
    plan = Plan(ops, workspace, PlanOptions(precision=precision))
    plan.segments()
    # All ones is NaN, so a kernel that counts on fresh memory being zero shows.
    backend.upload(workspace.memory, np.full(workspace.memory.size, 0xFF, np.uint8))
    plan.run()
    outputs = [backend.read(result) for result in results]
    return outputs if several else outputs[0]


def relative_error(actual, expected):
    """The L2 norm of the difference over that of `expected`."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
