"""The operands of a GEMM: how their elements lie in memory. See sources.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

from ...ir.geometry import Window
from ...ir.tensor import Tensor, dense_strides
from ..codegen.alignment import ELEMENT_BYTES, is_aligned
from ..codegen.index_space import divisor
from ..codegen.kernel import ELEMENT_TYPES, Pointer, Struct
from ..codegen.windows import at_least_planar, planar_axes

_COPY_BYTES = 16


class Layout(NamedTuple):
    """This shapes a kernel's code. It follows from the channels, whatever the other sizes."""

    along_depth: bool  # whether memory runs along the depth, and not along the outer index
    is_wide: bool  # whether it can be copied 16 bytes at a time

    def __str__(self) -> str:
        return f"Layout<{str(self.along_depth).lower()}, {str(self.is_wide).lower()}>"


class Source:
    """Reads a tensor as one matrix (outer index, depth) for each group."""

    def layout(self, view: Tensor) -> Layout:
        raise NotImplementedError

    def struct(self, view: Tensor) -> Struct:
        raise NotImplementedError

    def _pointer(self, view: Tensor) -> Pointer:
        return Pointer(view, lanes=_unit(view) if self.layout(view).is_wide else 1)


class Matrix(Source):
    """The tensor is (groups, outer index, depth)."""

    def layout(self, view: Tensor) -> Layout:
        _, outer, depth = map(abs, view.strides)
        along_depth = outer == 0 or 0 < depth < outer
        # With equal strides one size is 1, and the other may well be the batch size.
        return Layout(along_depth, outer != depth and _has_runs(view, 2 if along_depth else 1))

    def struct(self, view: Tensor) -> Struct:
        group_stride, outer_stride, depth_stride = _used_strides(view)
        return Struct(
            f"Matrix<{ELEMENT_TYPES[view.buffer.dtype]}>",
            data=self._pointer(view),
            group_stride=group_stride,
            outer_stride=outer_stride,
            depth_stride=depth_stride,
        )


class Filters(Source):
    """The tensor is (groups, outer index, *taps, channels), and runs along the outer index."""

    def layout(self, view: Tensor) -> Layout:
        return Layout(along_depth=False, is_wide=_has_runs(view, 1))

    def struct(self, view: Tensor) -> Struct:
        group_stride, outer_stride, *tap_strides, channel_stride = _used_strides(view)
        taps = planar_axes(view.shape[2:-1], 1)
        return Struct(
            f"Filters<{ELEMENT_TYPES[view.buffer.dtype]}, {len(taps)}>",
            data=self._pointer(view),
            group_stride=group_stride,
            outer_stride=outer_stride,
            channel_stride=channel_stride,
            tap_strides=planar_axes(tap_strides, 0),
            channels=divisor(view.shape[-1]),
            taps=[divisor(size) for size in taps],
        )


@dataclass(frozen=True)
class Patches(Source):
    """The tensor is an image, read as (output pixel, tap and channel) or as the transpose."""

    window: Window
    groups: int
    transposed: bool = False

    def layout(self, view: Tensor) -> Layout:
        is_wide = is_aligned(view, _unit(view), [view.shape[1] // self.groups])
        return Layout(not self.transposed, is_wide)

    def struct(self, view: Tensor) -> Struct:
        window, channels = at_least_planar(self.window), view.shape[1]
        image_stride, *strides, _ = dense_strides((1, *window.input, channels))
        options = ELEMENT_TYPES[view.buffer.dtype], window.rank, str(self.transposed).lower()
        return Struct(
            f"Patches<{', '.join(map(str, options))}>",
            data=self._pointer(view),
            size=window.input,
            strides=strides,
            image_stride=image_stride,
            channels=divisor(channels // self.groups),
            output=[divisor(size) for size in window.output],
            kernel=[divisor(size) for size in window.kernel],
            stride=window.stride,
            pad=window.pad,
            dilation=window.dilation,
        )


def _unit(view: Tensor) -> int:
    return _COPY_BYTES // ELEMENT_BYTES[view.buffer.dtype]


def _used_strides(view: Tensor) -> list[int]:
    """The stride of an axis of size 1 is never used, and may be anything."""
    return [x if size > 1 else 0 for size, x in zip(view.shape, view.strides, strict=True)]


def _has_runs(view: Tensor, axis: int) -> bool:
    """Return whether `axis` consists of whole, aligned runs of 16 bytes."""
    strides = _used_strides(view)
    return strides.pop(axis) == 1 and is_aligned(view, _unit(view), [view.shape[axis], *strides])
