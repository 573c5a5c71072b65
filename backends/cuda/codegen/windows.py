"""Kernels take a window's sizes at run time, and are specialised on its rank alone."""

from ...ir.geometry import Window


def at_least_planar(window: Window) -> Window:
    """Extend `window` to at least two axes, so that sequences use the kernels for images."""
    missing = max(2 - window.rank, 0)
    ones, zeros = (1,) * missing, (0,) * missing
    return Window(
        input=ones + window.input,
        output=ones + window.output,
        kernel=ones + window.kernel,
        stride=ones + window.stride,
        pad=zeros + window.pad,
        dilation=ones + window.dilation,
    )
