"""Reads kernel, stride and pad, which Convolution and Pooling spell in the same several ways."""

from dataclasses import dataclass

from ...backends.ir.expr import Shape
from ...backends.ir.geometry import Window
from ...protos.fields import given_fields
from ..core.layer import Layer

CONVOLUTION = "convolution_param"
# These replace a setting along the first of three spatial axes.
_ALONG_TIME = {"kernel_size": "kernel_depth", "stride": "temporal_stride", "pad": "temporal_pad"}


@dataclass(frozen=True)
class Sliding:
    """How convolution_param moves a kernel over the axes after `axis`."""

    axis: int
    kernel: Shape
    stride: Shape
    pad: Shape
    pad_end: Shape
    dilation: Shape

    @staticmethod
    def of(layer: Layer, shape: Shape) -> "Sliding":
        axis = layer.axis(layer.spec.convolution_param.axis, shape)
        rank = len(shape) - axis - 1
        pad = per_axis(layer, CONVOLUTION, "pad", rank, 0)
        is_uneven = bool(layer.spec.convolution_param.pad_end)
        return Sliding(
            axis,
            kernel=per_axis(layer, CONVOLUTION, "kernel_size", rank, None if rank else 1),
            stride=per_axis(layer, CONVOLUTION, "stride", rank, 1),
            pad=pad,
            pad_end=per_axis(layer, CONVOLUTION, "pad_end", rank, 0) if is_uneven else pad,
            dilation=per_axis(layer, CONVOLUTION, "dilation", rank, 1),
        )

    def window_over(self, layer: Layer, shape: Shape) -> Window:
        """Return the windows whose input is a bottom of this shape."""
        sizes = self._sizes(layer, shape)
        # C divides toward zero, so a kernel a little larger than the input gives one output.
        room = [size - self._overlap(axis) for axis, size in enumerate(sizes)]
        output = tuple(
            1 + (spare // stride if spare >= 0 else -(-spare // stride))
            for spare, stride in zip(room, self.stride, strict=True)
        )
        if any(size < 1 for size in output):
            raise layer.error(
                f"the kernel {self.kernel} does not fit into an input of {sizes} with pad "
                f"{self.pad}. Use a larger input, more pad or a smaller kernel."
            )
        return self._window(layer, sizes, output)

    def window_onto(self, layer: Layer, shape: Shape) -> Window:
        """Return the windows whose output is a bottom of this shape."""
        output = self._sizes(layer, shape)
        sizes = tuple((n - 1) * self.stride[a] + self._overlap(a) for a, n in enumerate(output))
        if any(size < 1 for size in sizes):
            raise layer.error(
                f"the pad {self.pad} is cut from the top, and leaves nothing of it for an input "
                f"of {output}. Use less pad or a larger input."
            )
        return self._window(layer, sizes, output)

    def _overlap(self, axis: int) -> int:
        """Return the length of input that gives one output."""
        pads = self.pad[axis] + self.pad_end[axis]
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1 - pads

    def _sizes(self, layer: Layer, shape: Shape) -> Shape:
        if len(shape) != (rank := self.axis + 1 + len(self.kernel)):
            raise layer.error(f"it was set up for {rank} axes, but the bottom has shape {shape}.")
        return shape[self.axis + 1 :]

    def _window(self, layer: Layer, sizes: Shape, output: Shape) -> Window:
        window = Window(sizes, output, self.kernel, self.stride, self.pad, self.dilation)
        layer.checked_shape(window.reach)
        # The primitives want a spatial axis.
        return window if sizes else Window((1,), (1,), (1,), (1,), (0,), (1,))


def per_axis(layer: Layer, block: str, name: str, rank: int, default: int | None) -> Shape:
    """Read a size for each spatial axis, from one value, one for each, or `_h` and `_w`."""
    param = getattr(layer.spec, block)
    stem = name.removesuffix("_size")
    given = given_fields(param)
    if f"{stem}_shape" in given:
        if name in given:
            raise layer.error(f"give either {name} or {stem}_shape, not both.", block)
        given = {**given, name: given[f"{stem}_shape"].dim}
    pair = f"{stem}_h", f"{stem}_w"
    halves = [half for half in pair if half in given]
    if len(halves) == 1 and block == "pooling_param" and name == "kernel_size" and name in given:
        layer.warn(f"{halves[0]} has no effect beside kernel_size.", block, halves[0])
        halves = []
    if halves:
        if name in given:
            raise layer.error(f"give either {name} or {pair[0]} and {pair[1]}, not both.", block)
        if rank != 2:
            raise layer.error(f"{pair[0]} and {pair[1]} need 2 spatial axes, not {rank}.", block)
        sizes = [getattr(param, half) for half in pair]
    elif name in given:
        sizes = [given[name]] if isinstance(given[name], int) else list(given[name])
    elif default is not None:
        sizes = [default]
    else:
        raise layer.error(f"set {name} in {block}.", block)
    if len(sizes) not in (1, rank):
        message = f"{name} is given {len(sizes)} times, but there are {rank} spatial axes."
        raise layer.error(message, block, name)
    least = 0 if name.startswith("pad") else 1
    if (temporal := _ALONG_TIME.get(name, "")) in given:
        if rank != 3:
            raise layer.error(f"{temporal} needs 3 spatial axes, not {rank}.", block, temporal)
        if given[temporal] < least:
            raise layer.error(f"set {temporal} to {least} or more.", block, temporal)
        sizes = [given[temporal], *(sizes * rank)[1:rank]]
    if min(sizes, default=least) < least:
        raise layer.error(f"the {stem} must be at least {least} on each axis.", block, name)
    return tuple(sizes * rank if len(sizes) == 1 else sizes)
