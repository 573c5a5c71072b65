from collections.abc import Sequence

from ....backends.ir.expr import Expr, Shape, to_real
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, positions_along
from ...core.layer import Layer, exactly
from ...core.registry import register

_BLOCK = "continuation_indicator_param"


def one_sequence_each(steps: int, streams: int) -> Expr:
    """Return a recurrent layer's `cont` for streams that all start at the first step."""
    return to_real(positions_along((steps, streams), 0) > 0)


@register("ContinuationIndicator")
class ContinuationIndicator(Layer):
    """An LSTM's cont (`time_step`, `batch_size`): 0 at the first step, and 1 at the others."""

    bottom_count = exactly(0)
    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.continuation_indicator_param
        if not param.time_step or not param.batch_size:
            raise self.error(f"set time_step and batch_size in {_BLOCK}.", _BLOCK)
        self._shape = self.checked_shape((param.time_step, param.batch_size))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return [one_sequence_each(*self._shape)]
