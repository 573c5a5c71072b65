"""A batch of series and its optional mask, arranged for sums over time."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.ir.expr import Operand, Shape, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import Layer
from ..normalization.mask import real_part


@dataclass(frozen=True)
class Steps:
    x: Tensor  # (N, 1, T, C), so that axis 1 can broadcast and the channels fill the vectors
    count: Operand  # of the real steps of each series, and at least 1

    @staticmethod
    def of(layer: Layer, ops: Program, bottoms: Sequence[Tensor], filling: float) -> "Steps":
        """`filling` replaces the padding, and must add nothing to the caller's sums."""
        check_series(layer, bottoms[0].shape)
        real = real_part(layer, ops, bottoms, (2,))
        x = bottoms[0] if real.is_real is None else where(real.is_real, bottoms[0], filling)
        count = real.count[:, :, :, None] if isinstance(real.count, Tensor) else real.count
        return Steps(ops.channels_last(x).transpose(0, 2, 1)[:, None], count)


def check_series(layer: Layer, shape: Shape) -> None:
    if len(shape) != 3 or shape[2] == 0:
        raise layer.error(f"the bottom must be (batch, channels, steps), but has shape {shape}.")
