"""Smaller convolutions with the same result, where most products would be with the padding."""

from dataclasses import dataclass, replace
from math import prod

from .expr import Shape
from .geometry import ConvGeometry, Window, divide_up


def without_unused_taps(geometry: ConvGeometry) -> tuple[ConvGeometry, tuple[slice, ...]] | None:
    """Return the geometry and the index of the weights that meet the input, or None if all do.

    A small image has such taps, above all under a dilated kernel.
    """
    window = geometry.window
    taps = [_used_taps(window, axis) for axis in range(window.rank)]
    if (kernel := tuple(map(len, taps))) == window.kernel:
        return None
    pad = tuple(window.pad[a] - taps[a].start * window.dilation[a] for a in range(window.rank))
    index = (slice(None), slice(None), *(slice(each.start, each.stop) for each in taps))
    return replace(geometry, window=replace(window, kernel=kernel, pad=pad)), index


def _used_taps(window: Window, axis: int) -> range:
    taps, pad, step = window.kernel[axis], window.pad[axis], window.dilation[axis]
    if pad == 0:
        return range(taps)
    first, stop = 0, taps
    if (before := pad - (window.output[axis] - 1) * window.stride[axis]) > 0:
        first = min(int(divide_up(before, step)), pad // step)
    if (end := pad + window.input[axis]) <= (taps - 1) * step:
        stop = int(divide_up(end, step))
    return range(first, stop) or range(taps)


@dataclass(frozen=True)
class TapsAsChannels:
    """On an axis that one window covers exactly, each tap meets one pixel, as a channel would.

    Attributes:
        geometry: The convolution in which those axes have a single pixel and a single tap.
        order: The axes of the input or of the weights, with those just after the channels.
        taps: The number of channels that each one becomes.
    """

    geometry: ConvGeometry
    order: Shape
    taps: int

    @staticmethod
    def of(geometry: ConvGeometry) -> "TapsAsChannels | None":
        window = geometry.window
        spanned = [axis for axis in range(window.rank) if _is_spanned(window, axis)]
        if geometry.groups > 1 or not spanned:
            return None
        others = [axis for axis in range(window.rank) if axis not in spanned]
        sizes, kernel = (
            tuple(1 if axis in spanned else size for axis, size in enumerate(shape))
            for shape in (window.input, window.kernel)
        )
        return TapsAsChannels(
            replace(geometry, window=replace(window, input=sizes, kernel=kernel)),
            (0, 1, *(2 + axis for axis in spanned + others)),
            prod(window.kernel[axis] for axis in spanned),
        )


def _is_spanned(window: Window, axis: int) -> bool:
    taps = window.kernel[axis]
    is_plain = taps > 1 and window.pad[axis] == 0 and window.dilation[axis] == 1
    return is_plain and window.output[axis] == 1 and window.input[axis] == taps
