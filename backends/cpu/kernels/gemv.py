"""The micro-kernel for a single column, where a GEMM would use one lane of each vector.

It takes a `GemmCall` in which A's rows and B's column are contiguous along the depth, and it runs
its vectors along that. It neither accumulates nor prefetches.
"""

from dataclasses import dataclass, replace

from ..codegen.bfloat16 import dot_add
from ..codegen.kernel import Arguments, Kernel
from ..codegen.llvm_ir import BFLOAT16, Function, Int, Pointer, Variable, Vector
from ..machine import Machine
from .gemm import ARGUMENT_NAMES

_ROWS = 8


@dataclass(frozen=True)
class Gemv(Kernel):
    is_bfloat16: bool

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        args, lanes = Arguments(code, ARGUMENT_NAMES), machine.lanes
        element = BFLOAT16 if self.is_bfloat16 else "float"
        add_product = dot_add if self.is_bfloat16 else Vector.multiply_add
        whole = args["depth"] // lanes * lanes

        def load(start: Pointer, step: Int, count: Int | None) -> Vector:
            words = replace(start, element="i32") if self.is_bfloat16 else start
            return (words + step).load(lanes, count)

        with code.loop(0, args["rows"], _ROWS) as first:
            rows = [(first + m).at_most(args["rows"] - 1) for m in range(_ROWS)]
            sums = [Variable(code.constant(0, lanes)) for _ in rows]
            with code.loop(0, args["pairs"]) as pair:
                offsets = args.pointer("offsets", "i64") + pair * 2
                a = [args.pointer("a", element) + row * args["a_row"] + offsets[0] for row in rows]
                b = args.pointer("b", element) + offsets[1]
                rest = args["depth"] - whole
                for start, stop, count in ((0, whole, None), (whole, args["depth"], rest)):
                    with code.loop(start, stop, lanes) as step:
                        column = load(b, step, count)
                        for total, row_start in zip(sums, a, strict=True):
                            factor = load(row_start, step, count)
                            total.value = add_product(factor, column, total.value)
            for total, row in zip(sums, rows, strict=True):
                (args.pointer("c") + row * args["c_row"]).store(total.value.sum())
