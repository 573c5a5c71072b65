"""A program, fused, lowered and given memory once, then replayed with next to no Python."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import dropwhile
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from .backend import Backend, Binding
from .ir.ops import Host, Op, Pause
from .ir.printing import format_lowered
from .ir.program import Program
from .ir.sizes import concrete
from .ir.speed import without_collections
from .ir.tensor import Bounds, Buffer, Tensor, joined_bounds
from .lowering import Lowering, PlanOptions
from .passes.constant_folding import ConstantGroup
from .passes.memory_planning import Placement
from .schedule import Schedule


class Workspace:
    """The memory for temporaries, shared by plans that run in turn. It only grows.

    What a plan keeps can be read until another plan runs in the same workspace.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.memory: Any = backend.allocate(0)
        self.plans: WeakSet[Plan] = WeakSet()  # those that hold addresses

    def reserve(self, size: int) -> None:
        if size > self.memory.size:
            # Free the old block first: the two together might not fit.
            self.release()
            self.memory = self.backend.allocate(0)
            self.memory = self.backend.allocate(size)

    def release(self) -> None:
        """Make every plan look up its addresses again before it next runs."""
        while self.plans:
            self.plans.pop().release()


@dataclass(frozen=True)
class Segment:
    """Operations that run without coming back to Python, or one host step."""

    label: str
    launch: Callable[[], None]
    written: Sequence[tuple[Buffer, Bounds]]  # the persistent ones

    def run(self) -> None:
        for buffer, bounds in self.written:
            if buffer.watchers:
                buffer.will_change(bounds)
            else:  # The same, without the call, which shows in the step of a tiny net.
                buffer.version += 1
        self.launch()
        for buffer, _ in self.written:
            if buffer.guests:
                buffer.after_change()


class _Constants:
    """The results of a group of constant operations. Plans for other sizes share them."""

    def __init__(self, group: ConstantGroup) -> None:
        self.group = group
        self.sources = [x for op in group.ops for x in op.buffers if x.persistent]
        self.memory: dict[Buffer, Any] = {}
        self.versions: list[int] | None = None  # of the sources, when the results were computed


class Plan:
    """If the program has symbolic sizes, this is its plan for the sizes that are bound now.

    Args:
        source: A program, or another plan whose fused and lowered operations this one takes.
    """

    def __init__(
        self, source: Program | Plan, workspace: Workspace, options: PlanOptions | None = None
    ) -> None:
        self._workspace, self.backend = workspace, workspace.backend
        if isinstance(source, Plan):
            self.lowering: Lowering = source.lowering
            self._shared: WeakValueDictionary[Hashable, _Constants] = source._shared
        else:
            self.lowering = Lowering(source, self.backend, options or PlanOptions())
            self._shared = WeakValueDictionary()
        lowering = self.lowering
        self._sizes = lowering.sizes.inputs if lowering.sizes else ()
        groups, self._schedule = lowering.schedule()
        self.ops = self._schedule.ops
        self.constant_bytes = 0  # of the constants that no earlier plan has
        self._constants = [self._constants_of(group) for group in groups]
        self._sources = list({x: None for each in self._constants for x in each.sources})
        self._versions: list[int] = []
        self._segments: list[Segment] | None = None
        self._placement: Placement | None = None

    def __str__(self) -> str:
        self._bind_sizes()
        return format_lowered((op, self.lowering.parts(op)) for op in self.lowering.fused)

    @cached_property
    def written(self) -> list[Buffer]:
        """The persistent buffers that it writes."""
        return list(joined_bounds(x for op in self.ops for x in op.persistent_writes))

    @cached_property
    def read_after_pause(self) -> frozenset[Buffer]:
        later = dropwhile(lambda op: not isinstance(op, Pause), self.lowering.fused)
        return frozenset(x.buffer for op in later for x in op.reads if x.buffer.persistent)

    def run(self) -> None:
        for segment in self.segments():
            segment.run()

    def before_pause(self) -> list[Segment]:
        """Return the segments up to the pause, or all if there is none."""
        return self.segments()[: self._schedule.parts_before_pause]

    def after_pause(self) -> list[Segment]:
        """Return the others. They need the workspace as the first ones have left it."""
        return self.segments()[self._schedule.parts_before_pause :]

    def segments(self) -> list[Segment]:
        """Allocate, compile and compute the constants, as far as that is still to do."""
        for buffer in self.lowering.persistent:
            if buffer.guests:
                buffer.before_use()
        if self._sources and self._versions != [x.version for x in self._sources]:
            self._compute_constants()
        if self._segments is None:
            self._compute_constants()
            results = {x: memory for each in self._constants for x, memory in each.memory.items()}
            # It stays the same, since a release may come between the pause and what follows it.
            self._placement = self._placement or self._schedule.placement(self.backend.size_of)
            self._segments = self._prepare(self._schedule, self._placement, results)
            self._workspace.plans.add(self)
        return self._segments

    def release(self) -> None:
        """Let go of all addresses until the next run."""
        self._segments = None
        if self._placement and not self.lowering.sizes:
            for buffer in self._placement.offsets:
                buffer.memory = None

    def _bind_sizes(self) -> None:
        if self.lowering.sizes:
            self.lowering.sizes.bind(self._sizes)

    def _constants_of(self, group: ConstantGroup) -> _Constants:
        values = []
        if trace := self.lowering.sizes:
            values = [trace.values[node] for op in group.ops for node in op.size_nodes]
        key = (group, *values)
        if (constants := self._shared.get(key)) is None:
            constants = self._shared[key] = _Constants(group)
            self.constant_bytes += sum(map(self.backend.size_of, group.results))
        return constants

    def _compute_constants(self) -> None:
        self._bind_sizes()
        backend, ops, results = self.backend, list[Op](), dict[Buffer, Any]()
        stale = [c for c in self._constants if c.versions != [x.version for x in c.sources]]
        for constants in stale:
            constants.memory = constants.memory or {
                x: backend.allocate(backend.size_of(x)).view(backend.dtype(x))
                for x in constants.group.results
            }
            ops += constants.group.ops
            results |= constants.memory
        if ops:
            schedule = Schedule(ops, (), results)
            placement = schedule.placement(backend.size_of)
            for segment in self._prepare(schedule, placement, results):
                segment.run()
            for buffer in placement.offsets:
                buffer.memory = None
        for constants in stale:
            constants.versions = [x.version for x in constants.sources]
        self._versions = [x.version for x in self._sources]

    @without_collections()
    def _prepare(
        self, schedule: Schedule, placement: Placement, results: Mapping[Buffer, Any]
    ) -> list[Segment]:
        binding, segments = self._bind(schedule.persistent, placement, results), []
        for label, ops, written in schedule.parts:
            if isinstance(ops[0], Host):
                segments.append(Segment(label, self._host_step(ops[0], binding), written))
            else:
                segments.append(Segment(label, self.backend.link(ops, binding), written))
        return segments

    def _bind(
        self, held: Sequence[Buffer], placement: Placement, results: Mapping[Buffer, Any]
    ) -> Binding:
        backend, workspace, trace = self.backend, self._workspace, self.lowering.sizes
        backend.check_room(placement.size + sum(map(backend.size_of, held)), "A pass of the net")
        workspace.reserve(placement.size)
        memory = {buffer: backend.memory(buffer) for buffer in held} | dict(results)
        for buffer in held:
            buffer.add_workspace(workspace)
        binding = Binding(workspace.memory, placement.offsets, memory, trace)
        if trace is None:  # Otherwise the plans for other sizes have the same buffers.
            for buffer in [*placement.offsets, *results]:
                buffer.memory = backend.bound_memory(buffer, binding)
        return binding

    def _host_step(self, op: Host, binding: Binding) -> Callable[[], None]:
        def bound(tensor: Tensor) -> Tensor:
            buffer = tensor.buffer
            if not buffer.persistent:
                memory = self.backend.bound_memory(buffer, binding)
                buffer = Buffer(concrete(buffer.size), buffer.dtype, memory=memory)
            return replace(concrete(tensor), buffer=buffer)

        targets, inputs = tuple(map(bound, op.targets)), tuple(map(bound, op.inputs))
        return partial(_call_host, self.backend, Host(targets, inputs, concrete(op.function)))


def _call_host(backend: Backend, op: Host) -> None:
    results = op.function(*map(backend.read, op.inputs))
    for target, result in zip(op.targets, results, strict=True):
        backend.write(target, result)
