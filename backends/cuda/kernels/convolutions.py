"""Convolution and its gradients as implicit GEMMs over the patches of an image."""

from collections.abc import Iterator
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from ...ir.geometry import Window
from ...ir.ops import Convolve, ConvolveGradients, Map, Op
from ...ir.tensor import Tensor, dense_strides, positions
from .gemm import Gemm, Patches, split


class _Phase(NamedTuple):
    """On one axis, the inputs that lie a stride apart, and the taps that ever meet them.

    The j-th of those inputs meets the t-th of those taps in output j - pad + t * dilation.
    """

    inputs: range
    taps: range
    pad: int
    dilation: int


def lower_forward(op: Convolve) -> list[Op]:
    window = op.geometry.window
    filters = _grouped(op.weights, op.geometry.groups)
    packing, right = _packed(filters.transpose(*range(3, filters.rank), 2, 0, 1))
    target = _pixels(op.target)
    lines = positions(target.shape[:1])
    forward = Gemm(target, lines, op.x, right, Patches(window), epilogue=op.epilogue)
    return [*packing, split(forward)]


def lower_gradients(op: ConvolveGradients) -> list[Op]:
    ops: list[Op] = []
    if op.target is not None:
        ops += _input_gradient(op, op.target)
    if op.x is not None and op.weight_gradient is not None:
        ops.append(_weight_gradient(op, op.x, op.weight_gradient))
    return ops


def _input_gradient(op: ConvolveGradients, dx: Tensor) -> Iterator[Op]:
    """Convolve `dy` once for each phase of the stride, which avoids multiplying by zeros."""
    window = op.geometry.window
    filters = _grouped(op.weights, op.geometry.groups)
    filters = filters.transpose(*range(3, filters.rank), 1, 0, 2)
    lines = positions((dx.shape[0], *window.input))
    for phases in product(*(_phases(window, axis) for axis in range(window.rank))):
        backward = Window(
            input=window.output,
            output=tuple(len(phase.inputs) for phase in phases),
            kernel=tuple(len(phase.taps) for phase in phases),
            stride=(1,) * window.rank,
            pad=tuple(phase.pad for phase in phases),
            dilation=tuple(phase.dilation for phase in phases),
        )
        packing, right = _packed(filters[tuple(_as_slice(phase.taps) for phase in phases)])
        chosen = lines[(slice(None), *(_as_slice(phase.inputs) for phase in phases))]
        yield from packing
        yield split(
            Gemm(_pixels(dx), chosen, op.dy, right, Patches(backward), epilogue=op.epilogue)
        )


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


def _weight_gradient(op: ConvolveGradients, x: Tensor, dw: Tensor) -> Gemm:
    window, groups = op.geometry.window, op.geometry.groups
    pixels, out_channels = _pixels(op.dy).shape
    columns, in_channels = out_channels // groups, dw.shape[1]
    right = op.dy.view((groups, pixels, columns), (columns, out_channels, 1))
    # Rows come as (tap, channel), but a filter is stored as (channel, tap).
    lines = positions((in_channels, window.taps)).transpose()
    target = dw.view((lines.size, out_channels), (1, lines.size))
    return split(Gemm(target, lines, x, right, Patches(window, transposed=True)))


def _grouped(weights: Tensor, groups: int) -> Tensor:
    """View the weights as (groups, out_channels / groups, in_channels / groups, *kernel)."""
    shape = (groups, weights.shape[0] // groups, *weights.shape[1:])
    return weights.view(shape, dense_strides(shape))


def _packed(filters: Tensor) -> tuple[list[Op], Tensor]:
    """Pack (*taps, channels, groups, columns) as a GEMM's right side. Return the copy and it."""
    *summed, groups, columns = filters.shape
    shape, strides = (groups, prod(summed), columns), (columns, groups * columns, 1)
    if filters.size == 0:
        return [], Tensor(filters.buffer, shape, strides)
    packed = Tensor.dense(filters.shape)
    return [Map((packed,), (filters,))], packed.view(shape, strides)


def _pixels(image: Tensor) -> Tensor:
    channels = image.shape[1]
    return image.view((image.size // channels, channels), (channels, 1))


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)
