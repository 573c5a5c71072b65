from collections.abc import Sequence
from typing import NamedTuple

from ...backends.ir.expr import Expr, Shape, sqrt
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos import caffe_pb2 as pb
from ..core.broadcasts import aligned, summed_to
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register


class _Saved(NamedTuple):
    axes: Sequence[int]
    gain: Tensor  # 1 / the norm over those axes


@register("Normalize")
class Normalize(Layer):
    """The SSD fork's x / sqrt(sum of x * x + `eps`), times a learned scale that starts at 1.

    The sum is over each sample or, without `across_spatial`, over the channels at each position.
    The scale is a scalar or, without `channel_shared`, (channels,). With no block of settings, as
    in forks for face recognition, there is no scale.
    """

    settings = ("norm_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        (block,) = self.settings
        self.param: pb.NormalizeParameter = getattr(self.spec, block)
        channels = shapes[0][self.axis(1, shapes[0])]
        if self.spec.HasField(block):  # type: ignore[arg-type]
            is_given = self.param.HasField("scale_filler")
            filler = self.param.scale_filler if is_given else pb.FillerParameter(value=1)
            self.add_blob(() if self.param.channel_shared else (channels,), filler)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        (x,) = bottoms
        if any(blob.shape not in ((), x.shape[1:2]) for blob in self.blobs):
            raise self.error(f"the scales are {self.blobs[0].shape}, but the bottom is {x.shape}.")
        axes = range(1, x.rank) if self.param.across_spatial else (1,)
        gain = ops.map(1 / sqrt(ops.sum(x * x, axes) + self.param.eps))
        return Forward([self._scaled(x * gain)], _Saved(axes, gain))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        (x,), (dy,), (axes, gain) = context.bottoms, context.gradients, context.saved
        unit, d_unit = x * gain, self._scaled(dy)
        dx = (d_unit - unit * ops.sum(d_unit * unit, axes)) * gain
        return [dx, *(summed_to(ops, dy * unit, 1, blob.shape) for blob in self.blobs)]

    def _scaled(self, value: Expr) -> Expr:
        return value * aligned(self.blobs[0].data, 1, len(value.shape)) if self.blobs else value


@register("NormalizeBBox")
class NormalizeBBox(Normalize):
    """Normalize, as early versions of OpenCV spell it."""

    settings = ("normalize_bbox_param",)
