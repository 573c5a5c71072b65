from collections.abc import Sequence

from ...backends.ir.expr import Expr, Shape, minimum, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos import caffe_pb2 as pb
from ..core.broadcasts import aligned, summed_to
from ..core.layer import BackwardContext, Gradients, Layer
from ..core.registry import register


@register("PReLU")
class PReLU(Layer):
    """x above zero, and x times a learned slope elsewhere.

    The slopes are (channels,), or one scalar with `channel_shared`. They start at 0.25.
    """

    settings = ("prelu_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.prelu_param
        filler = param.filler if param.HasField("filler") else pb.FillerParameter(value=0.25)
        self.add_blob(self._slopes_shape(shapes[0]), filler)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (x,), (slopes,) = bottoms, self.blobs
        if self._slopes_shape(x.shape) != slopes.shape:
            message = f"there are slopes for {slopes.size} channels, but the bottom has shape"
            raise self.error(f"{message} {x.shape}.")
        return [where(x > 0, x, x * aligned(slopes.data, 1, x.rank))]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        (x,), (dy,), (slopes,) = context.bottoms, context.gradients, self.blobs
        dx = where(x > 0, dy, dy * aligned(slopes.data, 1, x.rank))
        return [dx, summed_to(ops, dy * minimum(x, 0), 1, slopes.shape)]

    def _slopes_shape(self, shape: Shape) -> Shape:
        channels = shape[self.axis(1, shape)]
        return () if self.spec.prelu_param.channel_shared else (channels,)
