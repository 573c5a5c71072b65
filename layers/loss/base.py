"""What the losses share."""

from math import prod

from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import Layer, exactly

MIN_PROBABILITY = 1e-20
"""The losses that take a logarithm clamp probabilities to this, so that they stay finite."""


class Loss(Layer):
    """Compares a prediction with its target, and gives one number."""

    bottom_count = exactly(2)
    is_loss = True

    def batch_size(self, x: Tensor) -> int:
        """Return the divisor of a sum over the batch, which is at least 1."""
        return max(self._samples(x), 1)

    def as_rows(self, ops: Program, x: Tensor) -> Tensor:
        """Reshape `x` to one row for each sample."""
        return ops.reshape(x, (self._samples(x), prod(x.shape[1:])))

    def shaped_like(self, ops: Program, target: Tensor, x: Tensor) -> Tensor:
        if (target.shape[:1], target.size) != (x.shape[:1], x.size):
            raise self.error(
                "the bottoms need the same number of samples, and of values in each, "
                f"but their shapes are {x.shape} and {target.shape}."
            )
        return ops.reshape(target, x.shape)

    def _samples(self, x: Tensor) -> int:
        if not x.shape:
            raise self.error("a bottom has no axes, but the first must count the samples.")
        return x.shape[0]
