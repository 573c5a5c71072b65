"""Lowered operations in the order in which they run, cut where Python has to step in."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .ir.ops import Host, Mark, Op, Pause
from .ir.tensor import Bounds, Buffer, joined_bounds
from .passes.memory_planning import Placement, place


class Part(NamedTuple):
    """Operations that run without coming back to Python, or one host step."""

    label: str
    ops: tuple[Op, ...]
    written: list[tuple[Buffer, Bounds]]  # the persistent buffers


class Schedule:
    """All of this holds for any sizes at which the operations are lowered in the same way.

    Args:
        elsewhere: Temporaries that have memory of their own, and need no place in the workspace.
    """

    def __init__(
        self, ops: Sequence[Op], kept: Collection[Buffer], elsewhere: Collection[Buffer]
    ) -> None:
        self.ops, self._kept, self._elsewhere = ops, kept, elsewhere
        self.persistent = list({x: None for op in ops for x in op.buffers if x.persistent})
        self.parts: list[Part] = []
        label, pending, pause = "", list[Op](), None
        for op in [*ops, Mark("")]:
            if not isinstance(op, Host | Mark):
                pending.append(op)
                continue
            if pending:
                written = joined_bounds(x for each in pending for x in each.persistent_writes)
                self.parts.append(Part(label, tuple(pending), list(written.items())))
                pending = []
            if isinstance(op, Pause):
                pause = len(self.parts)
            if isinstance(op, Mark):
                label = op.label
            else:
                self.parts.append(Part(label, (op,), []))
        self.parts_before_pause = len(self.parts) if pause is None else pause
        self._placement: Placement | None = None
        self._room: dict[Buffer, int] = {}

    def placement(self, size_of: Callable[[Buffer], int]) -> Placement:
        """Each temporary has room for its largest size so far, so few sizes need a new one."""
        room = self._room
        if self._placement is None or any(size_of(x) > size for x, size in room.items()):

            def grown(buffer: Buffer) -> int:
                size = room[buffer] = max(size_of(buffer), room.get(buffer, 0))
                return size

            self._placement = place(self.ops, self._kept, grown, self._elsewhere)
        return self._placement
