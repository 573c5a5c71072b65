"""Tensors: strided views, in Caffe's axis order, of buffers that may not exist yet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from math import inf, prod
from typing import Any, Protocol, TypeVar
from weakref import WeakSet, ref

from .expr import Apply, Expr, Kind, Shape, broadcast_shapes, maximum, minimum, to_int
from .sizes import Size, larger, smaller
from .speed import cached_property

T = TypeVar("T")
Bounds = tuple[int, float]
"""The first element of a part of a buffer, and the one past its last."""
EVERYWHERE: Bounds = (0, inf)


class DType(Enum):
    REAL = "real"  # float32, or float64 on the reference back end when asked
    BFLOAT16 = "bfloat16"  # read as REAL and rounded when stored; only a pass assigns it
    INT = "int"  # int32
    BYTE = "byte"  # uint8: written by the host, read as INT


_INTEGERS = (DType.INT, DType.BYTE)


@dataclass(eq=False, repr=False)
class Buffer:
    """A flat array of elements.

    A persistent buffer starts as zeros and keeps its contents from one run of a plan to the next.
    Any other belongs to one program, and shares memory with those that are dead while it lives.
    """

    size: int
    dtype: DType
    persistent: bool = False
    memory: Any = None  # the back end's flat array, once there is one
    home: Any = None  # that back end, if the buffer is persistent
    version: int = 0  # counts the changes of its contents
    watchers: tuple[ref[Watcher], ...] = ()
    guests: tuple[ref[Guest], ...] = ()
    _is_busy: bool = False  # while it calls its guests, whose own use of it does not count
    _workspaces: WeakSet[AddressHolder] | None = None

    def before_use(self) -> None:
        """Call this before the contents are read or written."""
        self._call_guests("before_use")

    def will_change(self, bounds: Bounds = EVERYWHERE) -> None:
        """Call this before the elements within `bounds` are written."""
        self.version += 1
        for reference in self.watchers:
            if (watcher := reference()) is not None:
                watcher.before_change(self, bounds)

    def after_change(self) -> None:
        self._call_guests("after_change")

    def add_watcher(self, watcher: Watcher) -> None:
        self.watchers = (*_without(self.watchers, watcher), ref(watcher))

    def add_guest(self, guest: Guest) -> None:
        self.guests = (*_without(self.guests, guest), ref(guest))

    def remove_guest(self, guest: Guest) -> None:
        self.guests = _without(self.guests, guest)

    @contextmanager
    def without_guests(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def _call_guests(self, method: str) -> None:
        if self.guests and not self._is_busy:
            self._is_busy = True
            try:
                for reference in self.guests:
                    if (guest := reference()) is not None:
                        getattr(guest, method)()
            finally:
                self._is_busy = False

    def add_workspace(self, workspace: AddressHolder) -> None:
        if self._workspaces is None:
            self._workspaces = WeakSet()
        self._workspaces.add(workspace)

    def set_memory(self, memory: Any, home: Any) -> None:
        """Give it other memory, or none. The plans that knew the old address forget it."""
        if memory is not self.memory:
            self.memory, self.home = memory, home
            while self._workspaces:
                self._workspaces.pop().release()

    def reserve(self, size: int) -> None:
        """Make room for `size` elements. If it has to grow, it loses its contents."""
        if size > self.size:
            self.will_change()
            self.size = size
            self.set_memory(None, None)


def _without(references: tuple[ref[T], ...], target: T) -> tuple[ref[T], ...]:
    return tuple([x for x in references if x() is not target and x() is not None])


class Watcher(Protocol):
    """Wants a buffer's old contents before they are overwritten."""

    def before_change(self, buffer: Buffer, bounds: Bounds) -> None: ...


class Guest(Protocol):
    """Holds contents that a buffer still lacks: a script's writes, or those of a deferred plan."""

    def before_use(self) -> None: ...

    def after_change(self) -> None: ...


class AddressHolder(Protocol):
    def release(self) -> None: ...


POSITIONS = Buffer(2**31 - 1, DType.INT, persistent=True)
"""A buffer with no memory, in which each element is its own index."""


@dataclass  # It is never changed, but a frozen class takes three times as long to make.
class Tensor(Expr):
    """Strides and offset count elements. A stride is 0 on a broadcast axis and may be negative."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    def __hash__(self) -> int:
        return hash(self.buffer) + hash(self.offset)

    @staticmethod
    def dense(
        shape: Sequence[int],
        dtype: DType = DType.REAL,
        order: Sequence[int] | None = None,
        persistent: bool = False,
    ) -> Tensor:
        """Return a view of all of a new buffer. `order` lists the axes from slowest to fastest."""
        buffer = Buffer(prod(shape), dtype, persistent)
        return Tensor(buffer, tuple(shape), dense_strides(shape, order))

    @property
    def kind(self) -> Kind:
        return Kind.INT if self.buffer.dtype in _INTEGERS else Kind.REAL

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def order(self) -> Shape:
        """Return the axes from slowest to fastest."""
        steps = [-abs(stride) for stride in self.strides]
        return tuple(sorted(range(len(steps)), key=steps.__getitem__))

    @cached_property
    def is_row_major(self) -> bool:
        return self.is_dense()

    @property
    def lowest(self) -> int:
        """Return the offset of the element that comes first in memory."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((size - 1) * stride for size, stride in pairs if stride < 0)

    @property
    def reach(self) -> int:
        """Return the number of buffer elements from this view's lowest to its highest."""
        pairs = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * abs(stride) for size, stride in pairs) if self.size else 0

    @cached_property
    def span(self) -> range:
        """Return the range of the buffer from this view's lowest element to its highest."""
        return range(self.lowest, self.lowest + self.reach) if self.size else range(0)

    @cached_property
    def bounds(self) -> Bounds:
        """Return `span` as bounds, or the whole buffer if that depends on symbolic sizes."""
        if Size in map(type, (self.offset, *self.shape, *self.strides)):
            return EVERYWHERE
        return self.span.start, self.span.stop

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Return whether the elements are contiguous in `order` (row-major if None)."""
        wanted = dense_strides(self.shape, order)
        if wanted == self.strides:
            return True
        return all(self.shape[a] == 1 or self.strides[a] == wanted[a] for a in range(self.rank))

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Tensor:
        return Tensor(self.buffer, tuple(shape), tuple(strides), self.offset + shift)

    def transpose(self, *axes: int) -> Tensor:
        """Permute the axes into the given order, or reverse them."""
        axes = axes or tuple(reversed(range(self.rank)))
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def __getitem__(self, index: int | slice | tuple[int | slice | None, ...] | None) -> Tensor:
        """Index as NumPy's basic indexing does, but without the ellipsis."""
        shape, strides, shift, axis = [], [], 0, 0
        for item in index if isinstance(index, tuple) else (index,):
            if item is None:
                shape.append(1)
                strides.append(self.strides[axis - 1] if axis else self.size)
                continue
            size = self.shape[axis]
            if isinstance(item, slice):
                first, count, step = _resolve(item, size)
                shape.append(count)
                strides.append(self.strides[axis] * step)
            else:
                first = item + size if item < 0 else item
                if not 0 <= first < size:
                    raise IndexError(f"there is no index {item} on an axis of size {size}")
            shift += first * self.strides[axis]
            axis += 1
        return self.view([*shape, *self.shape[axis:]], [*strides, *self.strides[axis:]], shift)

    def narrow(self, axis: int, start: int, length: int) -> Tensor:
        return self[(*[slice(None)] * axis, slice(start, start + length))]

    def broadcast_to(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        if broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"cannot broadcast {self.shape} to {shape}")
        lead = len(shape) - self.rank
        kept = [s if self.shape[a] == shape[lead + a] else 0 for a, s in enumerate(self.strides)]
        return self.view(shape, [0] * lead + kept)

    def reshaped(self, shape: Sequence[int]) -> Tensor | None:
        """Return a view with a new shape in row-major order, or None if that needs a copy."""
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
        """View as (pixels, channels), merging all axes but axis 1, or return None if impossible."""
        pixels = self[:, 0].reshaped([self.size // self.shape[1]])
        if pixels is None:
            return None
        return self.view((pixels.size, self.shape[1]), (pixels.strides[0], self.strides[1]))


def _resolve(part: slice, size: int) -> tuple[int, int, int]:
    """Return the first index, the count and the step. `slice.indices` takes no symbolic size."""
    step = part.step or 1
    if part.start is None and part.stop is None and step == 1:
        return 0, size, 1
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: int | None, default: int) -> int:
        if given is None:
            return default
        return larger(given + size, low) if given < 0 else smaller(given, high)

    start = bound(part.start, low if step > 0 else high)
    stop = bound(part.stop, high if step > 0 else low)
    count = -((start - stop) // step)
    return (start, count, step) if count > 0 else (0, 0, step)


def joined_bounds(tensors: Iterable[Tensor]) -> dict[Buffer, Bounds]:
    """Return for each buffer the least bounds that hold all its views among `tensors`."""
    joined: dict[Buffer, Bounds] = {}
    for tensor in tensors:
        (start, stop), old = tensor.bounds, joined.get(tensor.buffer)
        joined[tensor.buffer] = (min(start, old[0]), max(stop, old[1])) if old else (start, stop)
    return joined


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def channels_last(rank: int) -> Shape:
    """Return the memory order of the axes that convolution and pooling use."""
    return (0, *range(2, rank), 1)


def positions(shape: Shape) -> Tensor:
    """Return a tensor that holds each element's row-major index, and needs no memory."""
    return Tensor(POSITIONS, shape, dense_strides(shape))


def positions_along(shape: Shape, axis: int) -> Tensor:
    """Return a tensor that holds each element's index on one axis."""
    return Tensor(POSITIONS, shape, tuple(int(a == axis) for a in range(len(shape))))


def gather(source: Tensor, index: Expr, axis: int) -> Expr:
    """Read `source` at `index` on `axis`. Its other axes broadcast against `index`.

    The index is clamped, so that no value from a file can take a kernel outside its buffer.
    """
    if source.shape[axis] == 0:
        raise ValueError("cannot gather from an empty axis")
    distance = minimum(maximum(to_int(index), 0), source.shape[axis] - 1) * source.strides[axis]
    start = source.narrow(axis, 0, 1)
    shape = broadcast_shapes(start.shape, index.shape)
    return Apply("gather", (start, distance), source.kind, shape)
