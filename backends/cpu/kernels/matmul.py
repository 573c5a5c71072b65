"""The matmul primitive."""

from dataclasses import replace

from ...ir.ops import Epilogue, Matmul
from ...ir.tensor import DType, Tensor
from ..codegen.kernel import Argument, Launch, even_block, round_up
from ..codegen.loop_nest import Axis
from ..machine import Machine
from . import sparse_matmul
from .contraction import Blocked, Contraction, column_block, packed_blocks, per_word
from .conv_direct import lower_rows
from .epilogues import epilogue_as_map
from .maps import assign
from .operands import in_words

_DEPTH_BLOCK = 256
_ROW_BLOCK, _TALL = 96, 1024
# Floats of the right-hand side that a unit reads again for each of its tiles of rows.
_PANEL = 1 << 14
# A right-hand side of more floats, columns and rows than these is copied block by block.
_CACHED, _WIDE, _DEEP = 1 << 19, 128, 128
# With fewer rows, rounding the right side to bfloat16 for a single use costs more than it saves.
_WORTH_ROUNDING = 48


def lower_matmul(op: Matmul, machine: Machine) -> list[Launch]:
    (rows, depth), columns = op.left.shape, op.right.shape[1]
    # Either a transposed right side is packed, or the left side and the result are transposed.
    is_transposed = op.right.strides[1] != 1 and rows >= _TALL // 4
    is_smaller = is_transposed and depth * columns <= rows * (depth + columns)
    repays_packing = op.is_repeated or rows >= _TALL or is_smaller
    if repays_packing and op.left.strides[1] == 1:
        return lower_rows(op, machine)
    dtype = op.operand_type if rows >= _WORTH_ROUNDING else DType.REAL
    if op.right.strides[1] == 1:
        (a, b), launches = _operands(op.left, op.right, dtype)
        operands, switch = (op.target, a, b, op.epilogue, machine), dict[str, Argument]()
        if dtype is DType.REAL:
            trying, switch = sparse_matmul.try_sparse(*operands)
            launches += trying
        return [*launches, replace(_gemm(*operands, dtype), switch=switch).launch(machine)]
    # InnerProduct's weights are transposed, so they cannot be loaded as vectors. The activations
    # are far smaller, so transpose those and compute the transposed result. Their padding is never
    # read.
    padded = round_up(rows, machine.lanes)
    left, result = Tensor.dense((depth, padded), dtype), Tensor.dense((columns, padded))
    (a, b), converting = _operands(op.right.transpose(), left, dtype)
    return [
        assign(left[:, :rows].transpose(), op.left),
        *converting,
        _gemm(result, a, b, None, machine, dtype).launch(machine),
        *epilogue_as_map(op.epilogue, result[:, :rows].transpose(), op.target),
    ]


def _operands(a: Tensor, b: Tensor, dtype: DType) -> tuple[tuple[Tensor, Tensor], list[Launch]]:
    """Convert the operands to `dtype`, unless the GEMM does that as it packs their blocks."""
    if dtype is DType.REAL:
        (a, first), (b, second) = in_words(a, dtype), in_words(b, dtype)
        return (a, b), first + second
    if _packs_in_pairs(a):
        return (a, b), []
    words, launches = in_words(a, dtype)
    return (words[:, : a.shape[1]], b), launches


def _packs_in_pairs(a: Tensor) -> bool:
    return a.strides[0] == 1 != a.strides[1]


def _gemm(
    c: Tensor, a: Tensor, b: Tensor, epilogue: Epilogue | None, machine: Machine, dtype: DType
) -> Contraction:
    row = Axis(a.shape[0], {"a": a.strides[0], "c": c.strides[0], "pixel": 1, "row": 1})
    step = Axis(a.shape[1], {"a": a.strides[1], "b": b.strides[0], "depth": 1})
    column = Axis(b.shape[1], {"b": 1, "c": 1, "column": 1})
    packed = ""
    if dtype is DType.BFLOAT16:
        packed = "ab" if _packs_in_pairs(a) else "b"
    elif b.size > _CACHED and column.extent >= _WIDE and step.extent >= _DEEP:
        packed = "ab" if a.strides[0] == 1 else "b"
    elif a.size > _CACHED and a.strides[0] == 1 and column.extent >= _WIDE // 2:
        packed = "ab"  # Each step of depth would otherwise read another page of A.
    if packed:
        height, width, words = packed_blocks(row.extent, column.extent, machine)
        depth = even_block(step.extent, words * per_word(dtype), per_word(dtype))
    else:
        depth = even_block(step.extent, _DEPTH_BLOCK)
        width = column_block(column.extent, _PANEL // depth, machine)
        height = even_block(row.extent, _ROW_BLOCK // (1 if width < column.extent else 4), 12)
    return Contraction(
        a=a,
        b=b,
        c=c,
        parallel=[column.blocks(width), row.blocks(height)],
        serial=[step.blocks(depth, round=1)],
        row=row,
        step=step,
        rows=Blocked(row.extent, height),
        columns=Blocked(column.extent, width),
        depth=Blocked(step.extent, depth),
        operand_type=dtype,
        epilogue=epilogue,
        packed=packed,
    )
