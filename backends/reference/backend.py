"""Runs each primitive as a line or two of NumPy."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Backend
from ..ir.loop import unrolled
from ..ir.ops import (
    Convolve,
    ConvolveGradients,
    Map,
    Matmul,
    Op,
    Pool,
    PoolGradient,
    Pooling,
    Product,
    Reduce,
    Reduction,
    ScatterAdd,
)
from ..ir.tensor import Buffer, DType, Tensor
from . import windows
from .elementwise import evaluate, rounded, view


class ReferenceBackend(Backend):
    name = "reference"
    fuses = False
    has_bfloat16 = True  # It rounds as such hardware does, and keeps the values in float32.

    def __init__(self, real: type[np.floating[Any]] = np.float32) -> None:
        self.real = real

    def describe(self) -> str:
        return f"NumPy {np.__version__}, {np.dtype(self.real)}"

    def allocate(self, size: int) -> NDArray[np.uint8]:
        return np.zeros(size, np.uint8)

    def dtype(self, buffer: Buffer) -> np.dtype[Any]:
        return np.dtype(self.real) if buffer.dtype is DType.BFLOAT16 else super().dtype(buffer)

    def float32_tensors(self, op: Op) -> Iterable[Tensor]:
        return ()

    def prepare(self, ops: Sequence[Op]) -> Callable[[], None]:
        def run() -> None:
            with np.errstate(all="ignore"):
                for op in unrolled(ops):
                    # A pooling's argmax indices come last, and may be unwanted.
                    for target, result in zip(op.writes, self._results(op), strict=False):
                        view(target)[...] = rounded(result, target.buffer.dtype)

        return run

    def _results(self, op: Op) -> Sequence[NDArray[Any]]:
        match op:
            case Map():
                return evaluate(op.formula, self.real)
            case Reduce():
                (values,) = evaluate(op.formula, self.real)
                return [_reduce(np.broadcast_to(values, op.shape), op)]
            case Product():
                return _products(op)
            case Pool(method=Pooling.MAX):
                return windows.max_pool(view(op.x), op.window)
            case Pool():
                return [windows.average_pool(view(op.x), op.window)]
            case PoolGradient() if op.argmax_indices is not None:
                return [windows.max_pool_gradient(view(op.dy), view(op.argmax_indices), op.window)]
            case PoolGradient():
                return [windows.average_pool_gradient(view(op.dy), op.window)]
            case ScatterAdd():
                sums, index = np.zeros(op.target.shape, self.real), view(op.index)
                inside = (index >= 0) & (index < len(sums))
                np.add.at(sums, index[inside], view(op.rows)[inside])
                return [sums]
        raise TypeError(f"expected a primitive but got {type(op).__name__}")


def _products(op: Product) -> list[NDArray[Any]]:
    def factor(tensor: Tensor) -> NDArray[Any]:
        return rounded(view(tensor), op.operand_type)

    if isinstance(op, Matmul):
        return [factor(op.left) @ factor(op.right)]
    if isinstance(op, Convolve):
        return [windows.convolve(factor(op.x), factor(op.weights), op.geometry)]
    assert isinstance(op, ConvolveGradients)
    dy, gradients = factor(op.dy), []
    if op.target is not None:
        gradients.append(windows.input_gradient(dy, factor(op.weights), op.geometry))
    if op.x is not None:
        gradients.append(windows.weight_gradient(factor(op.x), dy, op.geometry))
    return gradients


def _reduce(values: NDArray[Any], op: Reduce) -> Any:
    if op.reduction is Reduction.SUM:
        return values.sum(op.axes, np.float64, keepdims=True)
    numbers = np.where(np.isnan(values), -np.inf, values)
    if op.reduction is Reduction.MAX:
        return numbers.max(op.axes, keepdims=True)
    return numbers.argmax(op.axes[0], keepdims=True)
