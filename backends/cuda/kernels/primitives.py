"""Dispatches each primitive to its kernels."""

from collections.abc import Sequence

from ...ir.ops import (
    Convolve,
    ConvolveGradients,
    Map,
    Matmul,
    Op,
    Pool,
    PoolGradient,
    Reduce,
    ScatterAdd,
)
from ..codegen.kernel import Launch
from . import convolutions, gemm, maps, pooling, reductions, scatter


def lower(op: Op) -> Sequence[Op]:
    match op:
        case Reduce():
            return [reductions.staged(op)]
        case Matmul():
            return [gemm.lower_matmul(op)]
        case Convolve():
            return convolutions.lower_forward(op)
        case ConvolveGradients():
            return convolutions.lower_gradients(op)
    return [op]


def launches(op: Op) -> Sequence[Launch]:
    match op:
        case Launch():
            return [op]
        case Map():
            return [maps.launch(op)]
        case reductions.StagedReduce():
            return reductions.launches(op)
        case gemm.Gemm():
            return gemm.launches(op)
        case Pool():
            return [pooling.launch_forward(op)]
        case PoolGradient():
            return [pooling.launch_gradient(op)]
        case ScatterAdd():
            return [scatter.launch(op)]
    raise TypeError(f"expected a lowered primitive but got {type(op).__name__}")
