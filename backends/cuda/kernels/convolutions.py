"""Convolution and its gradients as implicit GEMMs over the patches of an image.

All three keep filters as (out_channels, *kernel, in_channels), so one packed copy serves a step.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import gcd
from typing import NamedTuple

from ...ir.geometry import ConvGeometry, Window
from ...ir.ops import Convolve, ConvolveGradients, Map, Op
from ...ir.tensor import DType, Tensor, channels_last, positions
from . import depthwise
from .depthwise import ThinConvolve, is_thin
from .gemm import Gemm, in_one_type, split
from .sources import Filters, Matrix, Patches, Source
from .tiles import Method

_BFLOAT16_RUN = 8  # the elements in a copy of 16 bytes


@dataclass(frozen=True, eq=False)
class Pack(Map):
    """Copies weights into the layout and the element type that the products read."""


class _Phase(NamedTuple):
    """On one axis, the inputs that lie a stride apart, and the taps that ever meet them.

    The j-th of those inputs meets the t-th of those taps in output j - pad + t * dilation.
    """

    inputs: range
    taps: range
    pad: int
    dilation: int


def takes_bfloat16(op: Convolve | ConvolveGradients) -> bool:
    """Return whether activations in bfloat16 would be read at full speed."""
    channels = op.weights.shape[0] // op.geometry.groups, op.weights.shape[1]
    return _is_depthwise(op.weights, op.geometry) or not any(x % _BFLOAT16_RUN for x in channels)


def lower_forward(op: Convolve, method: Method) -> list[Op]:
    geometry, target = op.geometry, _pixels(op.target, op.geometry.groups)
    packing, filters = _packed(op.weights, geometry, op.x)
    lines, window = positions(target.shape[1:2]), geometry.window
    if is_thin(geometry.groups, target.shape[2]):
        return [*packing, ThinConvolve(target, lines, op.x, filters, window, epilogue=op.epilogue)]
    depth = op.weights[0].size
    right = filters.view((*filters.shape[:2], depth), (filters.shape[1] * depth, depth, 1))
    source, left = _patches(op.x, window, geometry)
    forward = Gemm(target, lines, left, right, depth, method, (source, Matrix()))
    return [*packing, split(replace(forward, epilogue=op.epilogue))]


def lower_gradients(op: ConvolveGradients, method: Method) -> list[Op]:
    ops: list[Op] = []
    if op.target is not None:
        ops += _input_gradient(op, op.target, method)
    if op.x is not None and op.weight_gradient is not None:
        ops += _weight_gradient(op, op.x, op.weight_gradient, method)
    return ops


def _input_gradient(op: ConvolveGradients, dx: Tensor, method: Method) -> Iterator[Op]:
    """Convolve `dy` once for each phase of the stride, which avoids multiplying by zeros."""
    geometry, window = op.geometry, op.geometry.window
    packing, filters = _packed(op.weights, geometry, op.dy)
    yield from packing
    filters = filters.transpose(0, filters.rank - 1, *range(2, filters.rank - 1), 1)
    target, all_lines = _pixels(dx, geometry.groups), positions((dx.shape[0], *window.input))
    for phases in product(*(_phases(window, axis) for axis in range(window.rank))):
        backward = Window(
            input=window.output,
            output=tuple(len(phase.inputs) for phase in phases),
            kernel=tuple(len(phase.taps) for phase in phases),
            stride=(1,) * window.rank,
            pad=tuple(phase.pad for phase in phases),
            dilation=tuple(phase.dilation for phase in phases),
        )
        right = filters[(slice(None), slice(None), *(_as_slice(x.taps) for x in phases))]
        lines = all_lines[(slice(None), *(_as_slice(phase.inputs) for phase in phases))]
        if is_thin(geometry.groups, target.shape[2]):
            yield ThinConvolve(target, lines, op.dy, right, backward, epilogue=op.epilogue)
            continue
        source, left = _patches(op.dy, backward, geometry)
        sources: tuple[Source, Source] = source, Filters()
        if _is_pointwise(window):
            sources, right = (
                (source, Matrix()),
                right[(slice(None), slice(None), *[0] * window.rank)],
            )
        depth = backward.taps * right.shape[-1]
        yield split(Gemm(target, lines, left, right, depth, method, sources, epilogue=op.epilogue))


def _phases(window: Window, axis: int) -> Iterator[_Phase]:
    stride, pad, dilation = window.stride[axis], window.pad[axis], window.dilation[axis]
    kernel, common = window.kernel[axis], gcd(stride, dilation)
    for first in range(min(stride, window.input[axis])):
        meeting = (tap for tap in range(kernel) if (first + pad - tap * dilation) % stride == 0)
        tap = next(meeting, kernel)
        yield _Phase(
            inputs=range(first, window.input[axis], stride),
            taps=range(tap, kernel, stride // common),
            pad=(tap * dilation - first - pad) // stride,
            dilation=-dilation // common,
        )


def _weight_gradient(op: ConvolveGradients, x: Tensor, dw: Tensor, method: Method) -> list[Op]:
    geometry, groups = op.geometry, op.geometry.groups
    rows, columns = dw.shape[0] // groups, dw[0].size
    if is_thin(groups, min(rows, dw.shape[1])):
        return depthwise.lower_weight_gradient(x, op.dy, dw, geometry)
    copies, (x, dy) = in_one_type(x, op.dy)
    order = channels_last(dw.rank)
    packed = dw if dw.is_dense(order) else Tensor.dense(dw.shape, order=order)
    target = packed.view((groups, rows, columns), (rows * columns, columns, 1))
    left = _pixels(dy, groups).transpose(0, 2, 1)
    source, right = _patches(x, geometry.window, geometry, transposed=True)
    gemm = Gemm(target, positions((rows,)), left, right, left.shape[2], method, (Matrix(), source))
    return [*copies, split(gemm), *([] if packed is dw else [Map((dw,), (packed,))])]


def _patches(
    image: Tensor, window: Window, geometry: ConvGeometry, transposed: bool = False
) -> tuple[Source, Tensor]:
    if not _is_pointwise(geometry.window):
        return Patches(window, geometry.groups, transposed), image
    pixels = _pixels(image, geometry.groups)
    return Matrix(), pixels.transpose(0, 2, 1) if transposed else pixels


def _is_pointwise(window: Window) -> bool:
    """Return whether each patch is just the pixel in its place."""
    return (
        {*window.kernel, *window.stride} <= {1}
        and window.input == window.output
        and not any(window.pad)
    )


def _is_depthwise(weights: Tensor, geometry: ConvGeometry) -> bool:
    return weights.shape[:2] == (geometry.groups, 1) and geometry.groups > 1


def _packed(weights: Tensor, geometry: ConvGeometry, other: Tensor) -> tuple[list[Op], Tensor]:
    """Return the copy, if one is needed, and (groups, out_channels, *kernel, in_channels) of it.

    Args:
        other: The activations by which the weights will be multiplied.
    """
    order, dtype = channels_last(weights.rank), other.buffer.dtype
    if _is_depthwise(weights, geometry):  # A thread's lanes are neighbouring groups.
        order, dtype = (*order[1:], 0), DType.REAL
    is_ready = weights.is_dense(order) and weights.buffer.dtype is dtype
    packed = weights if is_ready else Tensor.dense(weights.shape, dtype, order)
    filters, columns = (
        packed.transpose(*channels_last(weights.rank)),
        weights.shape[0] // geometry.groups,
    )
    shape = (geometry.groups, columns, *filters.shape[1:])
    grouped = filters.view(shape, (columns * filters.strides[0], *filters.strides))
    return [] if is_ready else [Pack((packed,), (weights,))], grouped


def _pixels(image: Tensor, groups: int) -> Tensor:
    """View a channels-last image as (groups, pixels, channels of a group)."""
    channels = image.shape[1]
    shape = (groups, image.size // channels, channels // groups)
    return image.view(shape, (channels // groups, channels, 1))


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)
