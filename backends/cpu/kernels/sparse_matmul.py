"""A GEMM whose left side is mostly zeros, as gradients are after Maxout and Dropout.

Sparsity is known only at run time, so this kernel is launched beside the dense one, and one of the
two returns at once. It adds the nonzero terms in the same order, so the result is bit-identical.
Zero times infinity or NaN is NaN, so the dense kernel handles any right side that holds one.
"""

from dataclasses import dataclass, replace

from ...ir.expr import equal, to_real
from ...ir.geometry import divide_up
from ...ir.ops import Epilogue, Reduce, Reduction
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Arguments, Kernel, Launch
from ..codegen.llvm_ir import Bit, Function, Variable
from ..codegen.loop_nest import task_range
from ..machine import Machine
from .epilogues import EpilogueSpec, lower_epilogue
from .reductions import lower_reduce

_VECTORS, _ROWS = 8, 16
# The kernel loads a vector for each multiplication, so it wins only with far fewer of them, and
# with the right side in cache.
_MAX_DENSITY, _MAX_CACHED = 1 / 6, 1 << 20
_MIN_WORK = 1 << 22


def is_sparse(arguments: Arguments) -> Bit:
    nonzeros, poison = (arguments.pointer(name).load(1) for name in ("nonzeros", "poison"))
    return (nonzeros + poison < arguments.real("few", 1)).all()


@dataclass(frozen=True)
class SparseKernel(Kernel):
    epilogue_spec: EpilogueSpec

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        args, lanes, width = arguments, machine.lanes, _VECTORS * machine.lanes
        offsets, factors = replace(code.scratch, element="i64"), code.scratch + args["depth"] * 2
        with (
            code.when(is_sparse(args)),
            task_range(code, code.integer(_ROWS), args["rows"]) as row,
        ):
            count = Variable(code.integer(0))
            with code.loop(0, args["depth"]) as step:  # Branch-free, since it is unpredictable.
                value = (args.pointer("a") + row * args["a_row"] + step * args["a_step"]).load(1)
                offsets[count.value] = step * args["b_step"]
                (factors + count.value).store(value)
                count.value += 1 - value.equals(0).convert("zext", "i32").index(0)
            with code.loop(0, args["columns"], width) as nominal:
                column = nominal.at_most(args["columns"] - width)
                sums = [Variable(code.constant(0, lanes)) for _ in range(_VECTORS)]
                with code.loop(0, count.value) as term:
                    factor, b = (factors + term).broadcast(lanes), args.pointer("b") + column
                    for n, total in enumerate(sums):
                        vector = (b + offsets[term] + n * lanes).load(lanes)
                        total.value = factor.multiply_add(vector, total.value)
                for n, total in enumerate(sums):
                    address = args.pointer("c") + row * args["c_row"] + column + n * lanes
                    address.store(
                        self.epilogue_spec.apply(args, total.value, row, column + n * lanes)
                    )


def poison_of(x: Tensor) -> tuple[Tensor, list[Launch]]:
    """Return a number that is zero if all of `x` is finite and NaN if not, and its launches."""
    poison = Tensor.dense((1,) * x.rank)
    return poison, lower_reduce(Reduce(poison, Reduction.SUM, x * 0.0, tuple(range(x.rank))))


def try_sparse(
    c: Tensor, a: Tensor, b: Tensor, epilogue: Epilogue | None, machine: Machine
) -> tuple[list[Launch], dict[str, Argument]]:
    """Return the launches and the arguments of `is_sparse`, or none if it is not worth trying."""
    (rows, depth), columns = a.shape, b.shape[1]
    if columns < _VECTORS * machine.lanes or b.size > _MAX_CACHED or rows * b.size < _MIN_WORK:
        return [], {}
    nonzeros, (poison, checking) = Tensor.dense((1, 1)), poison_of(b)
    switch: dict[str, Argument] = {"nonzeros": nonzeros, "poison": poison}
    switch["few"] = a.size * _MAX_DENSITY
    epilogue_spec, epilogue_arguments = lower_epilogue(epilogue)
    arguments = {**switch, **epilogue_arguments, "a": a, "b": b, "c": c}
    arguments |= {"rows": rows, "depth": depth, "columns": columns, "c_row": c.strides[0]}
    arguments |= {"a_row": a.strides[0], "a_step": a.strides[1], "b_step": b.strides[0]}
    counting = lower_reduce(Reduce(nonzeros, Reduction.SUM, to_real(~equal(a, 0)), (0, 1)))
    launch = Launch(
        SparseKernel(epilogue_spec), arguments, divide_up(rows, _ROWS), ["c"], 3 * depth
    )
    return [*counting, *checking, launch], switch
