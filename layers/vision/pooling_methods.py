"""Pooling over one set of windows, as Pooling and SPP use it."""

from dataclasses import dataclass
from typing import Protocol

from ...backends.ir.expr import Expr, Shape, equal, where
from ...backends.ir.geometry import Window
from ...backends.ir.program import Program
from ...backends.ir.random import RandomKey, uniform
from ...backends.ir.tensor import Tensor, channels_last, positions
from ...protos import caffe_pb2 as pb
from ..core.layer import Layer
from .patches import col2im, patches, tap_axes, taps

# A usual window takes one pass, and a global one needs no formula of its own.
_TAPS_PER_PASS = 8


class Pooled(Protocol):
    @property
    def y(self) -> Tensor: ...

    def gradient(self, ops: Program, dy: Tensor) -> Expr: ...


@dataclass(frozen=True)
class PoolResult:
    """Each window's average, or else the element that `argmax_indices` locates in its plane."""

    y: Tensor
    argmax_indices: Tensor | None
    window: Window

    def gradient(self, ops: Program, dy: Tensor) -> Expr:
        return ops.pool_gradient(dy, self.window, self.argmax_indices)


@dataclass(frozen=True)
class StochasticMean:
    """The expected value of stochastic pooling: the sum of squares over the sum."""

    y: Tensor
    windows: Tensor
    sums: Tensor
    window: Window

    def gradient(self, ops: Program, dy: Tensor) -> Expr:
        y, dy = (ops.reshape(each, self.sums.shape) for each in (self.y, dy))
        parts = ops.map((2 * self.windows - y) * _ratio(dy, self.sums))
        return col2im(ops, parts, self.window)


def pool(
    layer: Layer, ops: Program, x: Tensor, method: int, window: Window, key: RandomKey
) -> Pooled:
    if method == pb.PoolingParameter.MAX:
        return PoolResult(*ops.max_pool(x, window), window)
    if method == pb.PoolingParameter.AVE:
        return PoolResult(ops.average_pool(x, window), None, window)
    windows = patches(ops, x, window)
    sums = ops.sum(windows, tap_axes(windows))
    shape = (*x.shape[:2], *window.output)
    if layer.is_training:
        thresholds = (1 - uniform(key, shape)) * ops.reshape(sums, shape)
        return _draw(ops, windows, thresholds, window)
    squares = ops.sum(windows * windows, tap_axes(windows))
    return StochasticMean(ops.reshape(_ratio(squares, sums), shape), windows, sums, window)


def pooling_window(
    layer: Layer, sizes: Shape, kernel: Shape, stride: Shape, pad: Shape, rounds_up: bool = True
) -> Window:
    output = []
    for a, size in enumerate(sizes):
        room = size + 2 * pad[a] - kernel[a]
        count = (room + stride[a] - 1 if rounds_up else room) // stride[a]
        # Caffe drops a window that starts past the input only if some axis is padded.
        output.append(count if any(pad) and count * stride[a] >= size + pad[a] else count + 1)
    if any(size < 1 for size in output):
        raise layer.error(
            f"the kernel {kernel} does not fit into an input of {sizes} with pad {pad}. "
            "Use a larger input or a smaller kernel."
        )
    return Window(sizes, layer.checked_shape(output), kernel, stride, pad, (1,) * len(sizes))


def spatial_sizes(layer: Layer, shape: Shape) -> Shape:
    if len(shape) < 3 or 0 in shape[2:]:
        raise layer.error(f"expected a bottom of (batch, channels, spatial axes), got {shape}.")
    return shape[2:]


def _ratio(numerator: Expr, sums: Tensor) -> Expr:
    return where(equal(sums, 0), 0, numerator / sums)


def _draw(ops: Program, windows: Tensor, thresholds: Expr, window: Window) -> PoolResult:
    """Choose the tap at which the running sum of each window reaches its threshold."""
    # Count from 1, so that the zeros around the image become -1, which means no index.
    numbers = patches(ops, positions((1, 1, *window.input)) + 1, window)
    (first, number), *rest = zip(taps(windows), taps(numbers), strict=True)
    order = channels_last(first.rank)
    starts = thresholds - first, first, number.broadcast_to(first.shape) - 1
    stored = [ops.copy(start, order) for start in starts]
    for start in range(0, len(rest), _TAPS_PER_PASS):
        left: Expr
        y: Expr
        argmax: Expr
        left, y, argmax = stored
        for value, number in rest[start : start + _TAPS_PER_PASS]:
            # Should rounding keep the threshold out of reach, the last positive tap stays.
            wins = (left > 0) & (value > 0)
            y, argmax = where(wins, value, y), where(wins, number - 1, argmax)
            left = where(left > 0, left - value, left)
        ops.assign_all(list(zip(stored, (left, y, argmax), strict=True)))
    return PoolResult(stored[1], stored[2], window)
