"""Operations that repeat on the successive rows of some tensors, as a recurrent layer's steps do.

The body is recorded and lowered once, however many steps there are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .ops import Op
from .tensor import Buffer, Tensor


@dataclass(eq=False, repr=False)
class RowBuffer(Buffer):
    """The memory of one of the `rows`, which a loop moves from each to the next."""

    rows: Tensor | None = None


@dataclass(frozen=True)
class LoopSlice:
    """A view that moves with the loop: at step t, `row` has the memory of `rows[t]`."""

    rows: Tensor
    row: Tensor

    @staticmethod
    def over(rows: Tensor) -> "LoopSlice":
        first = rows[0]
        buffer = RowBuffer(first.reach, rows.buffer.dtype, persistent=True, rows=rows)
        offset = first.offset - first.lowest
        return LoopSlice(rows, Tensor(buffer, first.shape, first.strides, offset))

    def move_to(self, step: int) -> None:
        span = self.rows[step].span
        self.row.buffer.memory = self.rows.buffer.memory[span.start : span.stop]


@dataclass(frozen=True, eq=False)
class Loop(Op):
    """Repeats `body` for each step. Within a step, a slice that is written overlaps no other."""

    steps: int
    body: tuple[Op, ...]
    slices: tuple[LoopSlice, ...]

    def each_step(self) -> Iterator[None]:
        """Move the slices to each step in order, and yield there."""
        for step in range(self.steps):
            for loop_slice in self.slices:
                loop_slice.move_to(step)
            yield
        for loop_slice in self.slices:  # Do not keep a released workspace alive.
            loop_slice.row.buffer.memory = None

    def _tensors(self, written: bool) -> list[Tensor]:
        wholes = {loop_slice.row.buffer: loop_slice.rows for loop_slice in self.slices}
        touched = [tensor for op in self.body for tensor in (op.writes if written else op.reads)]
        return [wholes.get(tensor.buffer, tensor) for tensor in touched]


def unrolled(ops: Sequence[Op]) -> Iterator[Op]:
    """Yield the operations with loops unrolled. Use each at once, since the slices move on."""
    for op in ops:
        if isinstance(op, Loop):
            for _ in op.each_step():
                yield from op.body
        else:
            yield op
