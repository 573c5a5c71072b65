from collections.abc import Sequence

from ...backends.ir.expr import Shape
from ..core.registry import register
from .convolution import Convolution


@register("DepthwiseConvolution")
class DepthwiseConvolution(Convolution):
    """A Convolution in which `group` and `num_output` default to the number of channels."""

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.convolution_param
        channels = shapes[0][self.axis(param.axis, shapes[0])]
        param.num_output = param.num_output or channels
        if not param.HasField("group"):
            param.group = channels
        super().setup(shapes)


@register("ConvolutionDepthwise")
class ConvolutionDepthwise(DepthwiseConvolution):
    """DepthwiseConvolution, as other forks spell it."""
