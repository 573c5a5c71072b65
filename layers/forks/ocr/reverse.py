from collections.abc import Sequence

from ....backends.ir.expr import Expr, Shape, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, gather
from ...core.broadcasts import aligned
from ...core.layer import BackwardContext, Forward, Gradients, Layer, exactly
from ...core.registry import register
from .sequence_faults import SequenceFaults
from .sequences import read_lengths, row_numbers


@register("Reverse")
class Reverse(Layer):
    """Reverses `axis`, which is 0 by default: the steps, for the backward half of a BiLSTM."""

    settings = ("reverse_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return [self._reversed(ops, bottoms[0])]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        return [self._reversed(ops, context.gradients[0])]

    def _reversed(self, ops: Program, x: Tensor) -> Tensor:
        axis = self.axis(self.spec.reverse_param.axis, x.shape)
        return ops.copy(x[(*[slice(None)] * axis, slice(None, None, -1))])


@register("ReverseTime")
class ReverseTime(Layer):
    """Reverses the first steps of each sequence of x (T, N, ...), as many as lengths (N) says.

    The later steps are copied if `copy_remaining` is set, and are 0 otherwise.
    """

    bottom_count = exactly(2)
    settings = ("reverse_time_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._faults = SequenceFaults(self, self.spec.bottom[1])

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor]:
        x = bottoms[0]
        if x.rank < 2 or not x.size:
            raise self.error(f"expected x of (steps, batch, ...), but its shape is {x.shape}.")
        steps, batch = x.shape[:2]
        lengths = read_lengths(self, ops, bottoms[1], batch)
        fact = f" steps, but there is room for 0 to {steps}."
        self._faults.watch(ops, (lengths < 0) | (lengths > steps), lengths, "it has ", fact)
        lengths = aligned(lengths, 0, x.rank)
        return Forward([self._reversed(x, lengths)], lengths)

    def backward(self, ops: Program, context: BackwardContext[Tensor]) -> Gradients:
        return [self._reversed(context.gradients[0], context.saved)]

    def _reversed(self, x: Tensor, lengths: Tensor) -> Expr:
        step, remaining = row_numbers(x), x if self.spec.reverse_time_param.copy_remaining else 0
        return where(step < lengths, gather(x, lengths - 1 - step, 0), remaining)
