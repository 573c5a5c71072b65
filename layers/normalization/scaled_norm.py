"""The base of the forks' layers that are BatchNorm and Scale in one."""

from collections.abc import Sequence
from typing import NamedTuple

from ...backends.ir.expr import Expr, Shape, sqrt
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...formats.models.blobs import StoredBlob
from ...protos import caffe_pb2 as pb
from ..core.broadcasts import aligned, summed_to
from ..core.layer import Affine, BackwardContext, Forward, Gradients, Layer
from .moments import MaskedAxes


class BatchStatistics(NamedTuple):
    """The mean and the biased variance of each channel, and how they standardise the batch."""

    part: MaskedAxes
    mean: Tensor
    variance: Tensor
    inverse_deviation: Tensor
    standardised: Expr


class ScaledNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * scale + shift, for each channel.

    The parameters have the shape (1, C, 1, 1), and the first two are the scale and the shift.
    """

    settings = ("bn_param",)

    @property
    def eps(self) -> float:
        raise NotImplementedError

    def stored_standardisation(self) -> Affine | None:
        """Return the step before scale and shift, unless it uses the batch's statistics."""
        raise NotImplementedError

    def add_parameters(self, shape: Shape, *fillers: pb.FillerParameter) -> None:
        for filler in fillers:
            self.add_blob((1, shape[self.axis(1, shape)], 1, 1), filler)

    def per_channel(self, index: int) -> Tensor:
        """Return a parameter with the shape (C,)."""
        return self.blobs[index].data[0, :, 0, 0]

    def can_load(self, index: int, stored: StoredBlob) -> bool:
        """Forks store the parameters as (C,), (1, C) or (1, C, 1, 1)."""
        channels = self.blobs[index].size
        return stored.data.size == channels == max(stored.data.shape, default=1)

    def affine(self, ops: Program) -> Affine | None:
        stored = self.stored_standardisation()
        return stored and stored.then(Affine(self.per_channel(0), self.per_channel(1)))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[BatchStatistics | None]:
        x, channels = bottoms[0], self.blobs[0].size
        if x.shape[1:2] != (channels,):
            raise self.error(f"it was set up for {channels} channels, but the bottom is {x.shape}.")
        if affine := self.affine(ops):
            return Forward([_apply(ops, affine, x)], None)
        part = MaskedAxes.of(ops, x.shape, (0, *range(2, x.rank)))
        mean, variance = part.moments(ops, x)
        inverse_deviation = ops.map(1 / sqrt(variance + self.eps))
        standardised = (x - mean) * inverse_deviation
        y = _apply(ops, Affine(self.per_channel(0), self.per_channel(1)), standardised)
        return Forward([y], BatchStatistics(part, mean, variance, inverse_deviation, standardised))

    def backward(self, ops: Program, context: BackwardContext[BatchStatistics | None]) -> Gradients:
        x, dy, batch = context.bottoms[0], context.gradients[0], context.saved
        scale = self.per_channel(0)
        if batch:
            standardised = batch.standardised
            gain = ops.map(batch.inverse_deviation * aligned(scale, 1, x.rank))
            dx = batch.part.standardised_gradient(ops, standardised, dy) * gain
        else:
            stored = self.stored_standardisation()
            assert stored is not None
            standardised = _apply(ops, stored, x)
            dx = dy * aligned(ops.map(stored.gain * scale), 1, x.rank)
        sums = (summed_to(ops, terms, 1, scale.shape) for terms in (dy * standardised, dy))
        return [dx, *(ops.reshape(each, self.blobs[0].shape) for each in sums)]


def _apply(ops: Program, affine: Affine, x: Expr) -> Expr:
    gain, shift = (aligned(ops.map(each), 1, len(x.shape)) for each in (affine.gain, affine.shift))
    return x * gain + shift
