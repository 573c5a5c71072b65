"""Tensors: strided views, in Caffe's axis order, of buffers that may not exist yet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from .expr import Apply, Expr, Kind, Shape, maximum, minimum, to_int


class DType(Enum):
    REAL = "real"  # float32, or float64 on the reference back end when asked
    INT = "int"  # int32
    BYTE = "byte"  # uint8: written by the host, read as INT


@dataclass(eq=False)
class Buffer:
    """A run of elements.

    A persistent buffer starts as zeros and keeps its contents from one run of a plan to the next.
    Any other belongs to one program, and shares memory with those that are dead while it lives.
    """

    size: int
    dtype: DType
    persistent: bool = False
    memory: Any = None  # the back end's flat array, once there is one
    home: Any = None  # that back end, if the buffer is persistent
    is_constant: bool = False  # a promise that it is never written again


POSITIONS = Buffer(2**31 - 1, DType.INT, persistent=True)
"""A buffer with no memory, in which each element is its own index."""


@dataclass(frozen=True)
class Tensor(Expr):
    """Strides and offset count elements. A stride is 0 on a broadcast axis and may be negative."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(
        shape: Sequence[int],
        dtype: DType = DType.REAL,
        order: Sequence[int] | None = None,
        persistent: bool = False,
    ) -> Tensor:
        """A view of all of a new buffer. `order` lists the axes from slowest to fastest."""
        buffer = Buffer(prod(shape), dtype, persistent)
        return Tensor(buffer, tuple(shape), dense_strides(shape, order))

    @property
    def kind(self) -> Kind:
        return Kind.REAL if self.buffer.dtype is DType.REAL else Kind.INT

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest."""
        return tuple(sorted(range(self.rank), key=lambda axis: -abs(self.strides[axis])))

    @cached_property
    def is_row_major(self) -> bool:
        return self.is_dense()

    @cached_property
    def span(self) -> range:
        """The part of the buffer from the lowest element of this view to the highest."""
        if self.size == 0:
            return range(0)
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        lowest = self.offset + sum(step for step in reach if step < 0)
        return range(lowest, lowest + sum(map(abs, reach)) + 1)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Whether the elements follow each other with no gap, in `order` (row-major if None)."""
        wanted = dense_strides(self.shape, order)
        return all(self.shape[a] == 1 or self.strides[a] == wanted[a] for a in range(self.rank))

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Tensor:
        return Tensor(self.buffer, tuple(shape), tuple(strides), self.offset + shift)

    def transpose(self, *axes: int) -> Tensor:
        """The axes in the given order, or reversed."""
        axes = axes or tuple(reversed(range(self.rank)))
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def __getitem__(self, index: int | slice | tuple[int | slice | None, ...] | None) -> Tensor:
        """NumPy's basic indexing, without the ellipsis."""
        shape, strides, shift, axis = [], [], 0, 0
        for item in index if isinstance(index, tuple) else (index,):
            if item is None:
                shape.append(1)
                strides.append(self.strides[axis - 1] if axis else self.size)
                continue
            chosen = range(self.shape[axis])[item]
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(self.strides[axis] * chosen.step)
                chosen = chosen.start if chosen else 0
            shift += chosen * self.strides[axis]
            axis += 1
        return self.view([*shape, *self.shape[axis:]], [*strides, *self.strides[axis:]], shift)

    def narrow(self, axis: int, start: int, length: int) -> Tensor:
        return self[(*[slice(None)] * axis, slice(start, start + length))]

    def broadcast_to(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"cannot broadcast {self.shape} to {shape}")
        lead = len(shape) - self.rank
        kept = [s * (self.shape[a] == shape[lead + a]) for a, s in enumerate(self.strides)]
        return self.view(shape, [0] * lead + kept)

    def reshaped(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements in row-major order under a new shape; None if that needs a copy."""
        if prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {tuple(shape)}")
        if self.is_dense() or self.size == 0:
            return self.view(shape, dense_strides(shape))
        runs: list[tuple[int, int]] = []  # evenly spaced elements as (count, stride), slowest first
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size > 1:
                runs.append((size, stride))
        strides = []
        left, stride = runs.pop()
        for size in reversed(shape):
            if left == 1 and runs and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.view(shape, strides[::-1])

    def as_rows(self) -> Tensor | None:
        """The view (pixels, channels), with all axes but axis 1 as pixels; None if uneven."""
        pixels = self[:, 0].reshaped([self.size // self.shape[1]])
        if pixels is None:
            return None
        return self.view((pixels.size, self.shape[1]), (pixels.strides[0], self.strides[1]))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def channels_last(rank: int) -> Shape:
    """The order of axes in memory around convolution and pooling."""
    return (0, *range(2, rank), 1)


def positions(shape: Shape) -> Tensor:
    """Each element's index in row-major order, whatever the layout of what it meets."""
    return Tensor(POSITIONS, shape, dense_strides(shape))


def positions_along(shape: Shape, axis: int) -> Tensor:
    """Each element's index on one axis."""
    return Tensor(POSITIONS, shape, tuple(int(a == axis) for a in range(len(shape))))


def gather(source: Tensor, index: Expr, axis: int) -> Expr:
    """`source` at `index` on `axis`; its other axes broadcast against `index`.

    The index is clamped, so that no value from a file can take a kernel outside its buffer.
    """
    if source.shape[axis] == 0:
        raise ValueError("cannot gather from an empty axis")
    distance = minimum(maximum(to_int(index), 0), source.shape[axis] - 1) * source.strides[axis]
    start = source.narrow(axis, 0, 1)
    shape = np.broadcast_shapes(start.shape, index.shape)
    return Apply("gather", (start, distance), source.kind, shape)
