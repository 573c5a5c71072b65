"""Dispatches each primitive to its kernels."""

from collections.abc import Iterable, Sequence

from ...ir.ops import (
    Convolve,
    ConvolveGradients,
    Map,
    Matmul,
    Op,
    Pool,
    PoolGradient,
    Product,
    Reduce,
    ScatterAdd,
    Sums,
)
from ...ir.tensor import DType, Tensor
from ..codegen.kernel import Launch
from . import convolutions, depthwise, gemm, maps, pooling, reductions, scatter
from .tiles import Method


def float32_tensors(op: Op) -> Iterable[Tensor]:
    match op:
        case Convolve() | ConvolveGradients():
            weights = op.weight_gradient if isinstance(op, ConvolveGradients) else None
            slow = [] if convolutions.takes_bfloat16(op) else op.activations
            return [op.weights, *slow, *([] if weights is None else [weights])]
        case Matmul(operand_type=DType.REAL):
            return [op.left, op.right]
        case Map() | Reduce() | Matmul() | Pool() | PoolGradient():
            return []
    return [*op.reads, *op.writes]


def lower(op: Op, uses_tf32: bool) -> Sequence[Op]:
    """Lower `op`. In bf16, a product whose activations are stored as float32 uses TF32."""
    may_round = uses_tf32 or (isinstance(op, Product) and op.operand_type is DType.BFLOAT16)
    method = Method.TENSOR_CORES if may_round else Method.FLOAT32
    match op:
        case Reduce():
            return [reductions.lower([op])]
        case Sums():
            return [reductions.lower(op.parts)]
        case Matmul():
            return gemm.lower_matmul(op, method)
        case Convolve():
            return convolutions.lower_forward(op, method)
        case ConvolveGradients():
            return convolutions.lower_gradients(op, method)
        case ScatterAdd():
            return scatter.lower(op)
    return [op]


def launches(op: Op) -> Sequence[Launch]:
    match op:
        case Launch():
            return [op]
        case Map():
            return [maps.launch(op)]
        case reductions.Reductions():
            return reductions.launches(op)
        case gemm.Gemm():
            return gemm.launches(op)
        case depthwise.ThinConvolve():
            return [depthwise.launch_forward(op)]
        case depthwise.ThinWeightGradient():
            return [depthwise.launch_weight_gradient(op)]
        case Pool() | PoolGradient():
            return [pooling.launch(op)]
        case scatter.SortedScatter():
            return scatter.launches(op)
    raise TypeError(f"expected a lowered primitive but got {type(op).__name__}")
