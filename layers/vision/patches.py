"""im2col as a view, and col2im, for layers that have no primitive of their own."""

from collections.abc import Sequence

import numpy as np

from ...backends.ir.expr import Expr, Kind, Shape
from ...backends.ir.geometry import Window
from ...backends.ir.program import Program
from ...backends.ir.tensor import DType, Tensor, channels_last


def patches(ops: Program, x: Expr, window: Window) -> Tensor:
    """Return the windows as (batch, channels, *outputs, *taps), with zeros for the padding."""
    if _canvas_sizes(window) == window.input:
        return _windows_of(ops.map(x), window)
    dtype = DType.REAL if x.kind is Kind.REAL else DType.INT
    canvas, inside = _blank_canvas(ops, x.shape[:2], window, dtype)
    ops.assign(inside, x)
    return _windows_of(canvas, window)


def col2im(ops: Program, parts: Tensor, window: Window) -> Tensor:
    """Return the gradient of `patches`: each pixel is the sum of the `parts` that lie on it."""
    canvas, inside = _blank_canvas(ops, parts.shape[:2], window, DType.REAL)
    # Windows may overlap, but one tap of all of them does not.
    for target, part in zip(taps(_windows_of(canvas, window)), taps(parts), strict=True):
        ops.assign(target, target + part)
    return inside


def taps(windows: Tensor) -> list[Tensor]:
    """Return, for each tap in row-major order, its element in each of the `windows`."""
    everywhere = [slice(None)] * tap_axes(windows).start
    return [windows[*everywhere, *tap] for tap in np.ndindex(windows.shape[len(everywhere) :])]


def tap_axes(windows: Tensor) -> range:
    return range(windows.rank // 2 + 1, windows.rank)


def _canvas_sizes(window: Window) -> Shape:
    return tuple(max(window.reach[a], window.pad[a] + window.input[a]) for a in range(window.rank))


def _blank_canvas(
    ops: Program, planes: Sequence[int], window: Window, dtype: DType
) -> tuple[Tensor, Tensor]:
    """Return zeros that are large enough for every window, and the view for the image."""
    canvas = Tensor.dense((*planes, *_canvas_sizes(window)), dtype, channels_last(2 + window.rank))
    ops.assign(canvas, 0)
    image = (slice(pad, pad + size) for pad, size in zip(window.pad, window.input, strict=True))
    return canvas, canvas[:, :, *image]


def _windows_of(canvas: Tensor, window: Window) -> Tensor:
    steps = zip(canvas.strides[2:] * 2, window.stride + window.dilation, strict=True)
    return canvas.view(
        (*canvas.shape[:2], *window.output, *window.kernel),
        (*canvas.strides[:2], *(stride * step for stride, step in steps)),
    )
