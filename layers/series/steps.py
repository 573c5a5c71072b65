"""A batch of series and its optional mask, arranged for sums over time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...backends.ir.expr import Expr, Operand, Shape, equal, maximum
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import Layer
from ..normalization.mask import is_real


@dataclass(frozen=True)
class Steps:
    x: Tensor  # (N, 1, T, C), so that axis 1 can broadcast and the channels fill the vectors
    mask: Tensor | None  # (N, 1, T, 1)
    count: Operand  # of the real steps of each series, and at least 1

    @staticmethod
    def of(layer: Layer, ops: Program, bottoms: Sequence[Tensor]) -> "Steps":
        check_series(layer, bottoms[0].shape)
        x = ops.channels_last(bottoms[0]).transpose(0, 2, 1)[:, None]
        if not bottoms[1:]:
            return Steps(x, None, x.shape[2] * 1.0)
        mask = ops.map(is_real(layer, *bottoms) * 1.0)[:, :, :, None]
        return Steps(x, mask, ops.map(maximum(ops.sum(mask, 2), 1)))

    def __getitem__(self, steps: slice) -> "Steps":
        mask = None if self.mask is None else self.mask[:, :, steps]
        return replace(self, x=self.x[:, :, steps], mask=mask)

    def only_real(self, condition: Expr) -> Expr:
        """Return `condition`, but false at the steps that are padding."""
        return condition if self.mask is None else condition & ~equal(self.mask, 0)


def check_series(layer: Layer, shape: Shape) -> None:
    if len(shape) != 3 or shape[2] == 0:
        raise layer.error(f"the bottom must be (batch, channels, steps), but has shape {shape}.")
