"""The launches of a training step on a GPU, with what each of them moves. No kernel runs."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import gpu_idle
import workloads
from google.protobuf.text_format import MessageToString

from cupresso.backends.cuda.codegen.alignment import ELEMENT_BYTES
from cupresso.backends.cuda.codegen.kernel import Launch, Pointer
from cupresso.backends.cuda.kernels import primitives
from cupresso.backends.cuda.kernels.depthwise import ThinWeightGradient
from cupresso.backends.cuda.kernels.gemm import Gemm
from cupresso.backends.cuda.kernels.reductions import Reductions
from cupresso.backends.ir.loop import Loop
from cupresso.backends.ir.ops import Op
from cupresso.backends.ir.tensor import Tensor
from cupresso.engine.solver.solver import Solver
from cupresso.protos.prototxt import parse_solver

_RECORDS = 256  # Few records are enough for a plan.


class Piece(NamedTuple):
    """A kernel of a step, before light ones are fused."""

    op: Op
    launch: Launch
    repeats: int

    @property
    def pointers(self) -> list[Pointer]:
        """Return the operands that it reads or writes."""
        pointers, op = [region.pointer for region in self.launch.regions], self.op
        if self.launch.name == "gemm" and isinstance(op, Gemm) and op.partials is not None:
            return [x for x in pointers if x.tensor in (op.left, op.right, op.partials)]
        return pointers

    def bytes_of(self, view: Tensor) -> int:
        return self.repeats * min(view.size, view.reach) * ELEMENT_BYTES[view.buffer.dtype]


@dataclass(frozen=True)
class Step:
    title: str
    pieces: list[Piece]
    nodes: Counter[Launch]  # of the graph

    def bytes_moved(self, is_light: bool) -> int:
        """Count each operand of each kernel once. All kernels but the GEMMs are light."""
        chosen = (x for x in self.pieces if (x.launch.name != "gemm") == is_light)
        return sum(x.bytes_of(pointer.tensor) for x in chosen for pointer in x.pointers)

    @property
    def serial_blocks(self) -> int:
        return sum(launch.serial_blocks * count for launch, count in self.nodes.items())

    @property
    def partial_bytes(self) -> int:
        """Return the bytes of the partial sums that products and reductions write."""
        once = {piece.op: piece for piece in self.pieces}.values()
        return sum(piece.bytes_of(view) for piece in once for view in _partials(piece.op))


def solver_of(name: str, folder: Path, batch: int = 0, precision: str = "float32") -> Solver:
    """Return a recipe's solver on a CuPy that does nothing. `precision` may also be "tf32"."""
    recipe = workloads.RECIPES[name]
    recipe = replace(recipe, records=_RECORDS, batch=batch or recipe.batch)
    settings = workloads.without_tests(workloads.prepare(recipe, folder, noise=True))
    text = MessageToString(settings) + ("precision: BF16" if precision == "bf16" else "")
    return Solver(parse_solver(text), gpu_idle.idle_backend(uses_tf32=precision == "tf32"))


def step_of(name: str, folder: Path, batch: int = 0, precision: str = "float32") -> Step:
    solver = solver_of(name, folder, batch, precision)
    solver.trainer.follow_settings()
    (stage,) = solver.executor.stages(solver.trainer._requests[True][0])
    for source in stage.batch_sources:
        source.load()
    plan = solver.executor.compile(stage).plan
    lowering, nodes = plan.lowering, Counter[Launch]()
    for piece in _pieces(plan.ops):
        nodes[piece.launch] += piece.repeats
    lowered = [part for op in lowering.fused for part in lowering.parts(op)]
    pieces = list(_pieces(plan.backend.specialise(lowered, lowering.kept)))
    title = (
        f"{workloads.RECIPES[name].title}, batch {stage.batch_sources[0].batch_size}, {precision}"
    )
    return Step(title, pieces, nodes)


def host_cost(name: str, folder: Path, steps: int = 250, rounds: int = 100) -> tuple[float, float]:
    """Return a step's microseconds on all the host's threads in the best round, and its uploads."""
    solver, laps = solver_of(name, folder), []
    for _ in range(rounds):
        gpu_idle.calls.clear()
        start = time.process_time()
        for _ in range(steps):
            solver.step()
        laps.append(time.process_time() - start)
    return 1e6 * min(laps) / steps, gpu_idle.calls["uploads"] / steps


def _pieces(ops: list[Op] | tuple[Op, ...], repeats: int = 1) -> Iterator[Piece]:
    for op in ops:
        if isinstance(op, Loop):
            yield from _pieces(op.body, op.steps)
        else:
            yield from (Piece(op, x, repeats) for x in primitives.launches(op) if x.blocks)


def _partials(op: Op) -> list[Tensor]:
    parts = op.parts if isinstance(op, Reductions) else [op]
    if not isinstance(op, Reductions | Gemm | ThinWeightGradient):
        return []
    return [part.partials for part in parts if part.partials is not None]
