from dataclasses import replace
from math import ceil, prod

from ...backends.ir.expr import Expr, Shape, total
from ...backends.ir.geometry import ConvGeometry, Window
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, channels_last
from ..core.layer import FanIn
from ..core.registry import register
from .convolution import Convolution
from .patches import patches, tap_axes, taps

# Bilinear upsampling blends 4 pixels, or 8 in three dimensions; bicubic blends 16.
_MAX_BLENDED = 16


@register("Deconvolution")
class Deconvolution(Convolution):
    """The transpose of Convolution: each input spreads over a window of the top.

    A size n becomes stride * (n - 1) + dilation * (kernel - 1) + 1 - 2 * pad. Weights are
    (channels, num_output / group, *kernel), and the bias is (num_output). To upsample, give one
    group to each channel and the "bilinear" filler.
    """

    @property
    def can_fold(self) -> bool:
        return False

    def fan_in(self, index: int) -> FanIn:
        if index > 0:
            return super().fan_in(index)
        (channels, outputs, *kernel), groups = self.blobs[0].shape, self._param.group
        return FanIn((groups, channels // groups, outputs, prod(kernel)), (1, 3))

    def _filter_counts(self) -> tuple[int, int]:
        return self._channels, self._param.num_output // self._param.group

    def window_for(self, shape: Shape) -> Window:
        return self._sliding.window_onto(self, shape)

    def _filtered(self, ops: Program, x: Tensor, weights: Tensor, geometry: ConvGeometry) -> Expr:
        if self._is_upsampling(geometry.window):
            return _upsample(ops, x, weights, geometry.window)
        return ops.deconvolve(x, weights, replace(geometry, is_deconvolution=True))

    def _gradients(
        self, ops: Program, x: Tensor, weights: Tensor, dy: Tensor, geometry: ConvGeometry
    ) -> tuple[Expr, Expr]:
        if self._is_upsampling(geometry.window):
            return _upsample_gradients(ops, x, weights, dy, geometry.window)
        _, dw = ops.convolve_gradients(dy, weights, x, geometry)
        return ops.convolve(dy, weights, geometry), dw

    def _is_upsampling(self, window: Window) -> bool:
        """Return whether each channel is enlarged on its own, which needs no GEMM."""
        return (
            self._param.group == self._channels == self._param.num_output
            and set(window.dilation) == {1}
            and prod(_blended(window)) <= _MAX_BLENDED
        )


def _blended(window: Window) -> Shape:
    """Return, for each axis, how many inputs contribute to one output."""
    return tuple(ceil(k / s) for k, s in zip(window.kernel, window.stride, strict=True))


def _upsample(ops: Program, x: Tensor, weights: Tensor, window: Window) -> Tensor:
    """Upsample in one pass: for stride s, y[s q + r] sums x[q - j] * weights[s j + r] over j."""
    rank, blended, stride = window.rank, _blended(window), window.stride
    ones, spatial = (1,) * rank, range(2, 2 + rank)
    cells = tuple(window.output[a] + blended[a] - 1 for a in range(rank))
    behind = tuple(count - 1 for count in blended)
    inputs = patches(ops, x, Window(window.output, cells, blended, ones, behind, ones))
    # As (1, channels, *j, *r), with zeros where the stride does not divide the kernel.
    filters = ops.channels_last(weights.transpose(1, 0, *spatial))
    phases = patches(
        ops, filters, Window(window.kernel, blended, stride, stride, (0,) * rank, ones)
    )
    phases = phases.transpose(0, 1, *tap_axes(phases), *spatial)

    # The pad is cut off as a view. Where the kernel ends inside a cell, so is the rest of that.
    sizes = (cells[a] * stride[a] for a in range(rank))
    y = Tensor.dense((*x.shape[:2], *sizes), order=channels_last(x.rank))
    by_cell = patches(ops, y, Window(y.shape[2:], cells, stride, stride, (0,) * rank, ones))
    pairs = zip(reversed(taps(inputs)), taps(phases), strict=True)
    ops.assign(by_cell, total(_at_each_tap(near) * _in_each_window(w) for near, w in pairs))
    return y[:, :, *(slice(window.pad[a], window.pad[a] + window.input[a]) for a in range(rank))]


def _upsample_gradients(
    ops: Program, x: Tensor, weights: Tensor, dy: Tensor, window: Window
) -> tuple[Expr, Expr]:
    windows, spatial = patches(ops, dy, window), range(2, x.rank)
    filters = ops.channels_last(weights.transpose(1, 0, *spatial))
    dx = ops.sum(windows * _in_each_window(filters), tap_axes(windows))
    return ops.reshape(dx, x.shape), ops.sum(windows * _at_each_tap(x), (0, *spatial))


def _at_each_tap(image: Tensor) -> Tensor:
    return image[*[slice(None)] * image.rank, *[None] * (image.rank - 2)]


def _in_each_window(filters: Tensor) -> Tensor:
    return filters[:, :, *[None] * (filters.rank - 2)]
