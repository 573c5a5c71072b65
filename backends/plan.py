"""A program, fused, lowered and given memory once, then replayed with next to no Python."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakSet

from .backend import Backend
from .ir.loop import Loop
from .ir.ops import Host, Mark, Matmul, Op
from .ir.program import Program
from .ir.tensor import Buffer
from .passes.constant_folding import hoist
from .passes.fusion import fuse, join_sums, prune
from .passes.memory_planning import Placement, place


class Workspace:
    """The memory for temporaries, shared by plans that run in turn. It only grows.

    What a plan keeps can be read until another plan runs in the same workspace.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.memory: Any = backend.allocate(0)
        self.plans: WeakSet[Plan] = WeakSet()

    def reserve(self, size: int) -> None:
        if size > self.memory.size:
            # Free the old block first: the two together might not fit.
            for plan in self.plans:
                plan.release()
            self.memory = self.backend.allocate(0)
            self.memory = self.backend.allocate(size)


@dataclass(frozen=True)
class Segment:
    """Operations that run without coming back to Python; or one host step."""

    label: str
    run: Callable[[], None]


class Plan:
    """With `split`, each of the program's marks starts a segment.

    With `hoists`, what follows from constant buffers alone is computed now, and never again.
    With `tunes` it will run many times at these very shapes, which is worth some preparation.
    """

    def __init__(
        self,
        program: Program,
        workspace: Workspace,
        split: bool = False,
        hoists: bool = False,
        tunes: bool = False,
    ) -> None:
        self._workspace = workspace
        self._backend = backend = workspace.backend
        ops = prune([op for op in program.ops if split or not isinstance(op, Mark)], program.kept)
        if backend.fuses:
            ops = fuse(ops, program.kept)
        if backend.joins_sums:
            ops = join_sums(ops)
        self.ops = _lowered(backend, ops)
        if tunes:
            self.ops = backend.tune(self.ops)
        self._segments: list[Segment] | None = None
        self.constant_bytes = self._compute_constants(program.kept) if hoists else 0
        self._placement = place(self.ops, program.kept, backend.size_of)
        workspace.plans.add(self)

    def run(self) -> None:
        for segment in self.segments():
            segment.run()

    def segments(self) -> list[Segment]:
        """Allocates and compiles when first asked."""
        if self._segments is None:
            self._bind(self.ops, self._placement)
            self._segments = self._prepare(self.ops)
        return self._segments

    def release(self) -> None:
        """Lets go of the workspace's memory until the next run."""
        self._segments = None
        for buffer in self._placement.offsets:
            buffer.memory = None

    def _compute_constants(self, kept: Collection[Buffer]) -> int:
        once, self.ops, results = hoist(self.ops, kept)
        for buffer in results:
            buffer.persistent = buffer.is_constant = True
        self._bind(once, place(once, (), self._backend.size_of))
        for segment in self._prepare(once):
            segment.run()
        return sum(map(self._backend.size_of, results))

    def _bind(self, ops: Sequence[Op], placement: Placement) -> None:
        backend = self._backend
        held = {x.buffer for op in ops for x in op.reads + op.writes if x.buffer.persistent}
        backend.check_room(placement.size + sum(map(backend.size_of, held)), "A pass of the net")
        self._workspace.reserve(placement.size)
        for buffer, offset in placement.offsets.items():
            memory = self._workspace.memory[offset : offset + backend.size_of(buffer)]
            buffer.memory = memory.view(backend.dtype(buffer))
        for op in ops:
            for tensor in op.reads + op.writes:
                backend.memory(tensor.buffer)

    def _prepare(self, ops: Sequence[Op]) -> list[Segment]:
        segments: list[Segment] = []
        label = ""
        pending: list[Op] = []
        for op in [*ops, Mark("")]:
            if not isinstance(op, Host | Mark):
                pending.append(op)
                continue
            if pending:
                segments.append(Segment(label, self._backend.prepare(pending)))
                pending = []
            if isinstance(op, Mark):
                label = op.label
            else:
                segments.append(Segment(label, partial(_call_host, self._backend, op)))
        return segments


def _lowered(backend: Backend, ops: Sequence[Op]) -> list[Op]:
    lowered: list[Op] = []
    for op in ops:
        if isinstance(op, Loop):
            lowered += _lowered_loop(backend, op)
        else:
            lowered += backend.lower(op)
    return lowered


def _lowered_loop(backend: Backend, loop: Loop) -> list[Op]:
    """What a product does to prepare weights that stay the same moves out of the loop."""
    changing = {tensor.buffer for op in loop.body for tensor in op.writes}
    changing.update(frame.row.buffer for frame in loop.frames)
    before, body = list[Op](), list[Op]()
    for op in loop.body:
        if not isinstance(op, Matmul) or op.right.buffer in changing:
            body += backend.lower(op)
            continue
        for part in backend.lower(replace(op, is_repeated=True)):
            if changing.isdisjoint(tensor.buffer for tensor in part.reads + part.writes):
                before.append(part)
            else:
                body.append(part)
                changing.update(tensor.buffer for tensor in part.writes)
    return [*before, replace(loop, body=tuple(body))]


def _call_host(backend: Backend, op: Host) -> None:
    results = op.function(*map(backend.read, op.inputs))
    for target, result in zip(op.targets, results, strict=True):
        backend.write(target, result)
