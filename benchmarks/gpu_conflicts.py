"""Has the emulator count the bank conflicts of the GEMM kernels."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import workloads

from cupresso.backends.cuda import CudaBackend
from cupresso.backends.cuda.kernels.gemm import Gemm
from cupresso.backends.ir.tensor import Tensor, positions

_DEPTH = 96  # Every stage of the pipeline is used.


def bank_conflicts(products: Iterable[Gemm]) -> tuple[int, int]:
    """Return the conflicts, and the number of the variants that were run.

    Where a kernel touches shared memory follows from its tile, its method and the layouts and the
    element type of its operands. So one block of a plain matmul stands for each such variant.
    """
    sys.path.insert(0, str(Path(workloads.ROOT, "tests")))
    from support.gpu import emulated_cupy

    variants = {(op.tile, op.method, op.layouts, op.left.buffer.dtype): op for op in products}
    with emulated_cupy() as cupy:
        cupy._machine.architectures, cupy._machine.bank_conflicts = (), 0
        backend = CudaBackend()
    backend.prepare([_one_block(op) for op in variants.values()])()
    backend.synchronize()
    return cupy._machine.bank_conflicts, len(variants)


def _one_block(op: Gemm) -> Gemm:
    sides = []
    for size, layout in zip(op.tile, op.layouts, strict=True):
        order = (0, 1, 2) if layout.along_depth else (0, 2, 1)
        gap = 8 if layout.is_wide else 1
        whole = Tensor.dense((1, size + gap, _DEPTH + gap), op.left.buffer.dtype, order, True)
        sides.append(whole[:, :size, :_DEPTH])
    target = Tensor.dense((1, *op.tile), persistent=True)
    block = replace(Gemm(target, positions(op.tile[:1]), *sides, _DEPTH, op.method), tile=op.tile)
    assert block.layouts == op.layouts
    return block
