"""Gives each temporary a place in one block of memory, reusing the places of dead ones."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ..ir.ops import Op
from ..ir.tensor import Buffer

ALIGNMENT = 256


@dataclass(frozen=True)
class Placement:
    offsets: dict[Buffer, int]  # in bytes
    size: int


def place(
    ops: Sequence[Op], kept: Collection[Buffer], size_of: Callable[[Buffer], int]
) -> Placement:
    """A temporary lives from the first operation that touches it to the last, or on if kept."""
    touched = [
        [tensor.buffer for tensor in op.writes + op.reads if not tensor.buffer.persistent]
        for op in ops
    ]
    last_use = {buffer: index for index, buffers in enumerate(touched) for buffer in buffers}
    dying = defaultdict(list)
    for buffer, index in last_use.items():
        if buffer not in kept:
            dying[index].append(buffer)

    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    size = 0
    for index, buffers in enumerate(touched):
        for buffer in buffers:
            if buffer not in offsets:
                length = -(-size_of(buffer) // ALIGNMENT) * ALIGNMENT
                start = offsets[buffer] = _smallest_gap(sorted(live.values()), length)
                live[buffer] = (start, start + length)
                size = max(size, start + length)
        for buffer in dying[index]:
            del live[buffer]
    return Placement(offsets, size)


def _smallest_gap(taken: Sequence[tuple[int, int]], length: int) -> int:
    gaps, end = [], 0
    for start, stop in taken:
        if start - end >= length:
            gaps.append((start - end, end))
        end = max(end, stop)
    return min(gaps)[1] if gaps else end
