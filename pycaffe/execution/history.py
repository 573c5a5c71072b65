"""Remembers enough of each pass to run it again, for the blobs that it has not kept."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import numpy as np

from cupresso.backends.backend import Backend
from cupresso.backends.ir.tensor import Bounds, Buffer
from cupresso.engine.execution.executor import Compiled
from cupresso.engine.net.graph import Value


class Backup:
    """A copy of a buffer. Its memory serves the next backup of that buffer once it is dropped."""

    def __init__(self, buffer: Buffer, spare: dict[Buffer, Buffer]) -> None:
        self._original, self._spare = buffer, spare
        self.copy: Buffer = spare.pop(buffer, Buffer(0, buffer.dtype, persistent=True))
        self.copy.reserve(buffer.size)
        self._size = buffer.size
        if (backend := buffer.home) is not None:
            backend.copy(backend.memory(self.copy)[: buffer.size], buffer.memory)

    def differs(self, backend: Backend) -> bool:
        """Whether the buffer now holds other bits."""
        if self._size != self._original.size:
            return True
        now, then = backend.memory(self._original), backend.memory(self.copy)[: self._size]
        first, second = (backend.download(x).view(np.uint8) for x in (now, then))
        return not np.array_equal(first, second)

    def __del__(self) -> None:
        self._spare[self._original] = self.copy


@dataclass(eq=False)
class PastPass:
    """One run of a stage, forward or backward. That of a host layer has no `compiled`.

    Attributes:
        watched: What it read and what it stored. A backup is made before any of that changes.
        kept: The values that are in their storage: data if it ran forward, gradients if backward.
        forward: The pass that a backward pass belongs to.
    """

    serial: int
    compiled: Compiled | None = None
    watched: Mapping[Buffer, Bounds] = field(default_factory=dict)
    kept: Collection[Value] = ()
    forward: PastPass | None = None
    backups: dict[Buffer, Backup] = field(default_factory=dict)
    was_replayed: bool = False

    def has_changed(self, buffers: Collection[Buffer], backend: Backend) -> bool:
        """Whether any of those that it watches now holds other bits than when it ran."""
        for buffer in buffers:
            buffer.before_use()
        return any(x in buffers and self.backups[x].differs(backend) for x in list(self.backups))

    def memory_then(self, buffer: Buffer, backend: Backend) -> Any:
        """Return memory that holds what `buffer` held when this pass ran."""
        buffer.before_use()
        backup = self.backups.get(buffer)
        return backend.memory(backup.copy if backup else buffer)


class History:
    """Makes the backups for the passes that are still remembered, each time as late as it can."""

    def __init__(self) -> None:
        self._passes: set[ref[PastPass]] = set()  # A WeakSet is too slow for each write.
        self._spare: dict[Buffer, Buffer] = {}
        self._watched: set[Buffer] = set()

    def add(self, past: PastPass) -> None:
        self._passes.add(ref(past, self._passes.discard))
        if not self._watched.issuperset(past.watched):
            for buffer in past.watched.keys() - self._watched:
                buffer.add_watcher(self)
            self._watched.update(past.watched)

    def back_up(self, buffer: Buffer) -> Backup:
        return Backup(buffer, self._spare)

    def before_change(self, buffer: Buffer, bounds: Bounds) -> None:
        backup = None
        for reference in tuple(self._passes):
            if (past := reference()) is None:
                continue
            watched = past.watched.get(buffer)
            overlaps = watched is not None and watched[0] < bounds[1] and bounds[0] < watched[1]
            if overlaps and buffer not in past.backups:
                past.backups[buffer] = backup = backup or self.back_up(buffer)
