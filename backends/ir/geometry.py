"""Where the windows of a convolution or a pooling lie."""

from dataclasses import dataclass
from math import prod

from .expr import Shape


@dataclass(frozen=True)
class Window:
    """The geometry of sliding windows. Each field has an entry for each spatial axis.

    Tap t of output o lies at input o * stride - pad + t * dilation. Taps before the start or past
    the end of the input meet nothing, so `output` alone says how far the windows overhang.
    """

    input: Shape
    output: Shape
    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return prod(self.kernel)

    @property
    def reach(self) -> Shape:
        """Return the extent of the padded input that the windows cover, on each axis."""
        return tuple(
            (self.output[a] - 1) * self.stride[a] + (self.kernel[a] - 1) * self.dilation[a] + 1
            for a in range(self.rank)
        )

    def divisors(self, axis: int) -> list[int]:
        """Return, for each output on `axis`, that axis's factor of an average's divisor."""
        starts = (o * self.stride[axis] - self.pad[axis] for o in range(self.output[axis]))
        # Caffe counts padding in the divisor, but not the overhang.
        return [min(self.kernel[axis], self.input[axis] + self.pad[axis] - s) for s in starts]


@dataclass(frozen=True)
class ConvGeometry:
    """Weights are (out_channels, in_channels / groups, *kernel).

    `direct` asks for direct convolution where a back end has a faster algorithm that rounds
    differently. `is_deconvolution` says that the input's gradient is a layer's output, so that it
    must be as exact as any forward pass.
    """

    window: Window
    groups: int = 1
    direct: bool = False
    is_deconvolution: bool = False


def divide_up(count: int, size: int) -> int:
    return -(-count // size)
