"""Follows pixel positions through a net, to find the offset at which a Crop aligns its bottoms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from .. import caffe_pb2 as pb
from ..fields import given_fields
from .writers import KEEP_POSITIONS_AND_CHANNELS, writer_of

_KEEP_POSITIONS = KEEP_POSITIONS_AND_CHANNELS | {"Concat", "Maxout", "Slice"}
_CONVOLUTIONS = ("Convolution", "ConvolutionDepthwise", "DepthwiseConvolution")


class CannotAlign(Exception):
    """Its text says why no crop aligns two blobs."""


@dataclass(frozen=True)
class _Map:
    """Takes a position p on one axis to scale * p + shift."""

    scale: Fraction = Fraction(1)
    shift: Fraction = Fraction(0)

    def after(self, first: "_Map") -> "_Map":
        return _Map(self.scale * first.scale, self.scale * first.shift + self.shift)

    def inverse(self) -> "_Map":
        return _Map(1 / self.scale, -self.shift / self.scale)


def aligning_offsets(net: pb.NetParameter, index: int) -> list[int]:
    """Return the row and column of a layer's first bottom that align with its second's corner."""
    if len(net.layer[index].bottom) != 2:
        raise CannotAlign("it needs two bottoms")
    return [_offset(net, index, axis) for axis in range(2)]


def is_padded_past_its_kernel(spec: pb.LayerParameter) -> bool:
    """Return whether it is a convolution whose first outputs see nothing but padding."""
    if spec.type not in _CONVOLUTIONS:
        return False
    extent, _, pad = _window(spec.convolution_param, 0)
    return pad >= extent


def _offset(net: pb.NetParameter, index: int, axis: int) -> int:
    cut, reference = net.layer[index].bottom
    onto_cut = dict(_ancestors(net, index, cut, axis))
    for blob, onto_reference in _ancestors(net, index, reference, axis):
        if blob not in onto_cut:
            continue
        between = onto_cut[blob].after(onto_reference.inverse())
        if between.scale != 1:
            raise CannotAlign(f"the first bottom has {between.scale} times the scale of the second")
        if between.shift < 0 or between.shift.denominator != 1:
            raise CannotAlign(f"the crop would start at {float(between.shift):g}")
        return int(between.shift)
    raise CannotAlign("the bottoms do not come from one blob through layers that keep positions")


def _ancestors(
    net: pb.NetParameter, reader: int, blob: str, axis: int
) -> Iterator[tuple[tuple[int, str], _Map]]:
    """`blob`, and the first bottoms that it comes from, each with the map from there to `blob`."""
    onward = _Map()
    while (writer := writer_of(net, reader, blob)) is not None:
        yield (writer, blob), onward
        spec = net.layer[writer]
        if not spec.bottom or not (step := _bottom_to_top(spec, axis)):
            return
        reader, blob, onward = writer, spec.bottom[0], onward.after(step)
    yield (-1, blob), onward  # An input with no shape has no layer.


def _bottom_to_top(spec: pb.LayerParameter, axis: int) -> _Map | None:
    if spec.type in _KEEP_POSITIONS:
        return _Map()
    if spec.type == "Crop" and spec.crop_param.axis in range(3):
        return _Map(shift=Fraction(-_on_axis(spec.crop_param.offset[-2:], axis, 0)))
    if spec.type not in (*_CONVOLUTIONS, "Deconvolution", "Pooling"):
        return None
    param = spec.pooling_param if spec.type == "Pooling" else spec.convolution_param
    extent, stride, pad = _window(param, axis)
    if extent < 1 or stride < 1:
        return None
    centres = _Map(Fraction(stride), Fraction(extent - 1, 2) - pad)  # of the windows
    return centres if spec.type == "Deconvolution" else centres.inverse()


def window_of_pooling(param: pb.PoolingParameter) -> list[tuple[int, int, int]]:
    """Return the kernel, the stride and the pad, down and across."""
    return [_window(param, axis) for axis in range(2)]


def _window(
    param: pb.ConvolutionParameter | pb.PoolingParameter, axis: int
) -> tuple[int, int, int]:
    """Return the extent of the dilated kernel, the stride and the pad on one axis."""
    given = given_fields(param)

    def size(name: str, default: int) -> int:
        sizes = given.get(f"{name.removesuffix('_size')}_{'hw'[axis]}", given.get(name, ()))
        return sizes if isinstance(sizes, int) else _on_axis(sizes, axis, default)

    extent = (size("kernel_size", 0) - 1) * size("dilation", 1) + 1
    return extent, size("stride", 1), size("pad", 0)


def _on_axis(sizes: Sequence[int], axis: int, default: int) -> int:
    return sizes[min(axis, len(sizes) - 1)] if sizes else default
