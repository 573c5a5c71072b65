"""Operations that repeat on the successive rows of some tensors, as a recurrent layer's steps do.

The body is recorded and lowered once, however many turns there are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .ops import Op
from .tensor import Buffer, Tensor


@dataclass(frozen=True)
class LoopSlice:
    """At turn t, the memory of `row` is that of `rows[t]`."""

    rows: Tensor
    row: Tensor

    @staticmethod
    def over(rows: Tensor) -> "LoopSlice":
        first = rows[0]
        buffer = Buffer(first.reach, rows.buffer.dtype, persistent=True)
        offset = first.offset - first.lowest
        return LoopSlice(rows, Tensor(buffer, first.shape, first.strides, offset))

    def move_to(self, step: int) -> None:
        span = self.rows[step].span
        self.row.buffer.memory = self.rows.buffer.memory[span.start : span.stop]


@dataclass(frozen=True, eq=False)
class Loop(Op):
    """Within one turn, a frame that is written overlaps no other."""

    steps: int
    body: tuple[Op, ...]
    frames: tuple[LoopSlice, ...]

    def each_turn(self) -> Iterator[None]:
        """Moves the frames to each turn in order."""
        for step in range(self.steps):
            for frame in self.frames:
                frame.move_to(step)
            yield
        for frame in self.frames:  # or they would keep a workspace alive that has been let go
            frame.row.buffer.memory = None

    def _tensors(self, written: bool) -> list[Tensor]:
        wholes = {frame.row.buffer: frame.rows for frame in self.frames}
        touched = [tensor for op in self.body for tensor in (op.writes if written else op.reads)]
        return [wholes.get(tensor.buffer, tensor) for tensor in touched]


def unrolled(ops: Sequence[Op]) -> Iterator[Op]:
    """Use each operation before taking the next, since the frames move on."""
    for op in ops:
        if isinstance(op, Loop):
            for _ in op.each_turn():
                yield from op.body
        else:
            yield op
