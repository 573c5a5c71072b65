"""Dot products of bfloat16: AVX-512's instruction, or the same arithmetic on any other processor.

A bfloat16 is the upper half of a float32. The dot product takes them in pairs, a pair to a word.
"""

from .llvm_ir import Vector

_NATIVE_LANES = (4, 8, 16)


def paired(first: Vector, second: Vector) -> Vector:
    """Return words that each hold a lane of both vectors of i16."""
    return (
        second.convert("zext", "i32").binary("shl", 16).binary("or", first.convert("zext", "i32"))
    )


def dot_add(a: Vector, b: Vector, total: Vector) -> Vector:
    """Add both products of each pair in the words `a` and `b` to `total`, in float32."""
    code = total.code
    if code.module.has_bfloat16 and total.lanes in _NATIVE_LANES:
        name = f"@llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
        pairs = f"<{2 * total.lanes} x bfloat>"
        code.module.declare(f"{total.type} {name}({total.type}, {pairs}, {pairs})")
        left, right = (code.assign(f"bitcast {x.typed} to {pairs}") for x in (a, b))
        operands = f"{total.typed}, {pairs} {left}, {pairs} {right}"
        return total.like(f"call {total.type} {name}({operands})")
    for instruction, operand in (("and", -(1 << 16)), ("shl", 16)):
        x, y = (each.binary(instruction, operand).convert("bitcast", "float") for each in (a, b))
        total = x.multiply_add(y, total)
    return total
