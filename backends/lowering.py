"""Turns a program into the operations that a back end has kernels for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from .backend import Backend
from .ir.loop import Loop
from .ir.ops import Convolve, Mark, Matmul, Op, Pause
from .ir.precision import Precision
from .ir.program import Program
from .ir.sizes import Guards
from .ir.tensor import Buffer
from .passes.constant_folding import ConstantGroup, hoist
from .passes.fusion import join_sums, optimise
from .passes.precision import assign_bfloat16
from .schedule import Schedule

_MAX_VARIANTS = 16  # of one operation, and of the whole


@dataclass(frozen=True)
class PlanOptions:
    """
    Attributes:
        split: Each of the program's marks starts a segment.
        tunes: The plan will run many times at these very shapes, which is worth some preparation.
        constants: Buffers that seldom change. What follows from them alone is computed ahead,
            and again only after they have changed.
    """

    split: bool = False
    tunes: bool = False
    constants: Collection[Buffer] | None = None
    precision: Precision = Precision.FLOAT32


class Lowering:
    """A fused program, with each operation lowered for the ranges of sizes that it has met.

    How an operation is lowered can depend on its sizes, as when a long sum takes a second round.
    Each way is a variant with guards of its own, so a new size lowers only what no variant covers.
    """

    def __init__(self, program: Program, backend: Backend, options: PlanOptions) -> None:
        self.backend, self.kept, self.sizes = backend, program.kept, program.sizes
        ops = program.operations
        if not options.split:
            ops = [op for op in ops if isinstance(op, Pause) or not isinstance(op, Mark)]
        ops = optimise(ops, program.kept, program.observed, backend.fuses)
        if options.precision is Precision.BF16:
            ops = assign_bfloat16(ops, program.kept, backend.float32_tensors)
        self.fused = join_sums(ops) if backend.joins_sums else ops
        self.persistent = list({x: None for op in ops for x in op.buffers if x.persistent})
        self.constants: frozenset[Buffer] | None = None
        self._unchanging: set[Buffer] = set()  # the constants, and what follows from them alone
        if options.constants is not None:
            written = {tensor.buffer for op in ops for tensor in op.writes}
            self.constants = frozenset(options.constants) - written
            groups, _ = hoist(self.fused, self.kept, self.constants)
            self._unchanging.update(self.constants, *(group.results for group in groups))
        self._tunes = options.tunes
        self._schedules: dict[tuple[Op, ...], tuple[list[ConstantGroup], Schedule]] = {}
        self._variants: dict[Op, list[tuple[Guards, Sequence[Op]]]] = {}

    def schedule(self) -> tuple[list[ConstantGroup], Schedule]:
        """Return the constant operations and all the others, for the sizes that are bound now."""
        key = tuple([part for op in self.fused for part in self.parts(op)])
        if (found := self._schedules.get(key)) is None:
            ops, groups = (
                self.backend.tune(key, self.kept) if self._tunes else list(key),
                list[ConstantGroup](),
            )
            if self.constants is not None:
                groups, ops = hoist(ops, self.kept, self.constants)
            results = {buffer for group in groups for buffer in group.results}
            if len(self._schedules) == _MAX_VARIANTS:
                del self._schedules[next(iter(self._schedules))]
            found = self._schedules[key] = groups, Schedule(ops, self.kept, results)
        return found

    def parts(self, op: Op) -> Sequence[Op]:
        if self.sizes is None:
            return self._lowered(op)
        variants = self._variants.setdefault(op, [])
        for guards, parts in variants:
            if guards.hold(self.sizes.values):
                return parts
        with self.sizes.guarding() as expected:
            parts = self._lowered(op)
        del variants[_MAX_VARIANTS - 1 :]
        variants.append((Guards(expected), parts))
        return parts

    def _lowered(self, op: Op) -> Sequence[Op]:
        if isinstance(op, Loop):
            return self._lowered_loop(op)
        if isinstance(op, Matmul | Convolve):
            weights = op.right if isinstance(op, Matmul) else op.weights
            if weights.buffer in self._unchanging:
                op = replace(op, is_repeated=True)
        return self.backend.lower(op)

    def _lowered_loop(self, loop: Loop) -> list[Op]:
        """What a GEMM does to prepare weights that stay the same moves out of the loop."""
        changing = {tensor.buffer for op in loop.body for tensor in op.writes}
        changing.update(loop_slice.row.buffer for loop_slice in loop.slices)
        before, body = list[Op](), list[Op]()
        for op in loop.body:
            if not isinstance(op, Matmul) or op.right.buffer in changing:
                body += self.backend.lower(op)
                continue
            for part in self.backend.lower(replace(op, is_repeated=True)):
                if changing.isdisjoint(part.buffers):
                    before.append(part)
                else:
                    body.append(part)
                    changing.update(tensor.buffer for tensor in part.writes)
        return [*before, replace(loop, body=tuple(body))]
