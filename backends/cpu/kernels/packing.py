"""Copies blocks of a GEMM's operands to scratch, just before the micro-kernel reads them.

That avoids cache conflicts. For bfloat16 it also interleaves each two steps of depth, since the
dot-product instruction wants them side by side. How many operands are packed is a run-time
argument, so that a new size needs no new kernel: none, B's block, or the blocks of both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..codegen.bfloat16 import paired
from ..codegen.kernel import Arguments
from ..codegen.llvm_ir import Int, Pointer
from .gemm import GemmCall


def packed(args: Arguments, call: GemmCall, lanes: int) -> GemmCall:
    """Pack float32 operands, and return the call that reads the copies."""
    code, depth = call.a.code, call.a.code.integer(call.depth)
    for name in "ab":
        with _lines(args, call, name) as (source, count, pair), code.loop(0, depth) as k:
            row = source + k * args[f"{name}_step"]
            copy = _scratch(args, name) + (pair * depth + k) * args[f"{name}_packed_step"]
            whole = count // lanes * lanes
            for start, stop, width in ((0, whole, lanes), (whole, count, 1)):
                with code.loop(start, stop, width) as n:
                    (copy + n).store((row + n).load(width))
    return _reading_copies(args, call, depth)


def packed_in_pairs(args: Arguments, call: GemmCall, lanes: int) -> GemmCall:
    """Pack operands of either type as pairs of bfloat16. An odd depth gets a step of zeros."""
    code, depth = call.a.code, call.a.code.integer(call.depth)
    words = (depth + 1) // 2
    for name in "ab":
        with _lines(args, call, name) as (source, count, pair), code.loop(0, words) as k:
            step, has_second = args[f"{name}_step"], k * 2 + 1 < depth
            first = source + k * 2 * step
            second = has_second.select(first + step, first)
            copy = _scratch(args, name) + (pair * words + k) * args[f"{name}_packed_step"]
            whole = count // lanes * lanes
            for start, stop, is_partial in ((0, whole, False), (whole, count, True)):
                with code.loop(start, stop, lanes) as n:
                    left = count - n if is_partial else None
                    low, high = ((row + n).load_bfloat16(lanes, left) for row in (first, second))
                    (copy + n).store(paired(low, has_second.select(high, high.match(0))))
    call = _reading_copies(args, call, words)
    # The micro-kernel's strides count halves of words.
    a_row = (args["copies"] > 1).select(code.integer(2), code.integer(call.a_row))
    return replace(
        call, a_row=a_row, a_step=args["a_packed_step"] * 2, b_step=args["b_packed_step"] * 2
    )


def _scratch(args: Arguments, name: str) -> Pointer:
    offset = args[f"{name}_scratch"]
    return offset.code.scratch + offset


@contextmanager
def _lines(args: Arguments, call: GemmCall, name: str) -> Iterator[tuple[Pointer, Int, Int]]:
    """If the operand is packed, yield for each pair its block, its width and the pair's number."""
    code, is_a = call.a.code, name == "a"
    with code.when(args["copies"] > int(is_a)), code.loop(0, call.pairs) as pair:
        offset = args.pointer("offsets", "i64")[pair * 2 + int(not is_a)]
        start, count = (call.a, call.rows) if is_a else (call.b, call.columns)
        yield start + offset, code.integer(count), pair


def _reading_copies(args: Arguments, call: GemmCall, steps: Int) -> GemmCall:
    has_a, has_b = args["copies"] > 1, args["copies"] > 0
    return replace(
        call,
        a=has_a.select(_scratch(args, "a"), call.a),
        b=has_b.select(_scratch(args, "b"), call.b),
        a_step=args["a_packed_step"],
        b_step=args["b_packed_step"],
        depth=has_b.select(steps * call.pairs, steps),
        pairs=has_b.select(steps.code.integer(1), args["pairs"]),
    )
