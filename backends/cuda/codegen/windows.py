"""Kernels take a window's sizes at run time, and are specialised on its rank alone."""

from collections.abc import Sequence

from ...ir.expr import Shape
from ...ir.geometry import Window


def planar_axes(values: Sequence[int], filler: int) -> Shape:
    """Extend a value for each axis to at least two axes."""
    return (*[filler] * (2 - len(values)), *values)


def at_least_planar(window: Window) -> Window:
    """Extend `window` to at least two axes, so that sequences use the kernels for images."""
    return Window(
        input=planar_axes(window.input, 1),
        output=planar_axes(window.output, 1),
        kernel=planar_axes(window.kernel, 1),
        stride=planar_axes(window.stride, 1),
        pad=planar_axes(window.pad, 0),
        dilation=planar_axes(window.dilation, 1),
    )
