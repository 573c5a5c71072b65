"""Assigns each temporary an offset in one workspace, reusing the memory of dead ones."""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ..ir.ops import Op, Pause
from ..ir.tensor import Buffer

ALIGNMENT = 256


@dataclass(frozen=True)
class Placement:
    offsets: dict[Buffer, int]  # in bytes
    size: int


def place(
    ops: Sequence[Op],
    kept: Collection[Buffer],
    size_of: Callable[[Buffer], int],
    elsewhere: Collection[Buffer] = (),
) -> Placement:
    """A temporary lives from the first operation that touches it to the last.

    It lives to the end if it is kept, or alive at a pause: what follows a pause may run again.
    Those in `elsewhere` have memory of their own, and get no place.
    """
    last_use = {buffer: op for op in ops for buffer in op.temporaries}
    for buffer in kept:
        last_use.pop(buffer, None)
    offsets: dict[Buffer, int] = {}
    lengths: dict[Buffer, int] = {}  # of the live ones that will die
    block = _Block()
    for op in ops:
        if type(op) is Pause:
            lengths.clear()
        for buffer in op.temporaries:
            if buffer not in offsets and buffer not in elsewhere:
                length = lengths[buffer] = -(-size_of(buffer) // ALIGNMENT) * ALIGNMENT
                offsets[buffer] = block.allocate(length)
        for buffer in op.temporaries:
            if last_use.get(buffer) is op and buffer in lengths:
                block.free(offsets[buffer], lengths.pop(buffer))
    return Placement(offsets, block.size)


class _Block:
    """A best-fit allocator. What fits in no gap goes on top of all that is in use."""

    def __init__(self) -> None:
        self.size = 0
        self._top = 0
        self._gaps: list[tuple[int, int]] = []  # length and start, in ascending order
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def allocate(self, length: int) -> int:
        index = bisect_left(self._gaps, (length, 0))
        if index == len(self._gaps):
            start = self._top
            self._top += length
            self.size = max(self.size, self._top)
            return start
        room, start = self._gaps.pop(index)
        del self._stop_of[start], self._start_of[start + room]
        if room > length:
            self._add_gap(start + length, start + room)
        return start

    def free(self, start: int, length: int) -> None:
        stop = start + length
        if start in self._start_of:
            start = self._start_of[start]
            self._remove_gap(start)
        if stop in self._stop_of:
            stop = self._remove_gap(stop)
        if stop == self._top:
            self._top = start
        else:
            self._add_gap(start, stop)

    def _add_gap(self, start: int, stop: int) -> None:
        insort(self._gaps, (stop - start, start))
        self._stop_of[start], self._start_of[stop] = stop, start

    def _remove_gap(self, start: int) -> int:
        """Return where it stopped."""
        stop = self._stop_of.pop(start)
        del self._start_of[stop], self._gaps[bisect_left(self._gaps, (stop - start, start))]
        return stop
