"""Blobs as Python sees them: in pycaffe, and in the layers that run on the host."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Protocol, SupportsIndex, overload

from ...backends.backend import Backend
from ...backends.ir.expr import Shape
from ...backends.reference import ReferenceBackend
from ...errors import CupressoError
from .blob import Blob, shape_problem
from .int_vec import IntVec
from .synced_memory import Array, SyncedMemory


class LiveBlob(ABC):
    """An array of values and an array of gradients, which have the same shape.

    Both are C-contiguous, writable and live: the next pass reads what you write into them, and then
    overwrites them with its own results.
    """

    @property
    @abstractmethod
    def plain_shape(self) -> Shape:
        """The shape as a plain tuple, which is faster for the engine."""

    @property
    def shape(self) -> IntVec:
        """The sizes of the axes. Images are (batch, channels, height, width)."""
        return IntVec(self.plain_shape)

    @property
    def data(self) -> Array:
        """The values, as float32. Write them with `blob.data[...] = values`."""
        return self._array(is_diff=False)

    @property
    def diff(self) -> Array:
        """The gradient of the loss with respect to `data`."""
        return self._array(is_diff=True)

    @property
    def count(self) -> int:
        """The number of elements."""
        return prod(self.plain_shape)

    @property
    def num(self) -> int:
        """The size of axis 0. It is an error for a blob of more than four axes."""
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        """The size of axis 1, or 1 if there is no such axis."""
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        """The size of axis 2, or 1 if there is no such axis."""
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        """The size of axis 3, or 1 if there is no such axis."""
        return self._legacy_size(3)

    def reshape(self, *sizes: SupportsIndex) -> None:
        """Change the shape. Read `data` and `diff` again afterwards, since they may be new arrays.

        Args:
            *sizes: The size of each axis, as in `blob.reshape(*array.shape)`.

        Raises:
            CupressoError: A size is negative, or the blob would be too large.
        """
        self.set_shape(_as_shape(sizes))

    def __repr__(self) -> str:
        return f"<Blob of shape {self.shape}>"

    @abstractmethod
    def _array(self, is_diff: bool) -> Array: ...

    @abstractmethod
    def set_shape(self, shape: Shape) -> None: ...

    def _legacy_size(self, axis: int) -> int:
        if len(self.plain_shape) > 4:
            raise CupressoError(f"A blob of shape {self.shape} has more than 4 axes. Use .shape.")
        return (*self.plain_shape, 1, 1, 1, 1)[axis]


class NamedBlob(LiveBlob):
    """The blob behind one name in a net: a top, and what in-place layers write to it."""

    def __init__(self) -> None:
        self.data_memory, self.diff_memory = SyncedMemory(), SyncedMemory()
        self._shape: Shape = (0,)

    @property
    def plain_shape(self) -> Shape:
        return self._shape

    def _array(self, is_diff: bool) -> Array:
        return (self.diff_memory if is_diff else self.data_memory).array(self._shape)

    def set_shape(self, shape: Shape) -> None:
        self._shape = shape


class ParameterHolder(Protocol):
    """The part of a layer that its parameters need."""

    blobs: list[Blob]

    @property
    def backend(self) -> Backend: ...


@dataclass
class _NoLayer:
    """Holds the blobs of a BlobVec that a script has made for itself."""

    blobs: list[Blob] = field(default_factory=list)
    backend: Backend = field(default_factory=ReferenceBackend)


class LiveParameter(LiveBlob):
    """Two of these are equal if they are views of the same memory."""

    def __init__(self, layer: ParameterHolder, blob: Blob) -> None:
        self._layer, self._blob = layer, blob

    @property
    def plain_shape(self) -> Shape:
        return self._blob.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LiveParameter) and self._blob.owner is other._blob.owner

    def __hash__(self) -> int:
        return hash(self._blob.owner)

    def _array(self, is_diff: bool) -> Array:
        return self._blob.array(self._layer.backend, is_diff)

    def set_shape(self, shape: Shape) -> None:
        self._blob.reshape(shape)
        Blob.rebindings += 1


class LiveParameters(MutableSequence[LiveParameter]):
    """A layer's `blobs`. A parameter that is put into it is shared with where it came from."""

    def __init__(self, layer: ParameterHolder | None = None) -> None:
        self._layer = layer or _NoLayer()

    def add_blob(self, *sizes: SupportsIndex) -> None:
        """Append a parameter full of zeros."""
        self._layer.blobs.append(Blob(_as_shape(sizes)))
        self._layer.blobs[-1].is_filled = True
        Blob.rebindings += 1

    def insert(self, index: int, value: LiveParameter) -> None:
        self._layer.blobs.insert(index, _borrowed(value))
        Blob.rebindings += 1

    def __len__(self) -> int:
        return len(self._layer.blobs)

    def __iter__(self) -> Iterator[LiveParameter]:
        return (LiveParameter(self._layer, blob) for blob in self._layer.blobs)

    @overload
    def __getitem__(self, index: int) -> LiveParameter: ...

    @overload
    def __getitem__(self, index: slice) -> list[LiveParameter]: ...

    def __getitem__(self, index: int | slice) -> LiveParameter | list[LiveParameter]:
        return list(self)[index]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        blobs = self._layer.blobs
        if isinstance(index, slice):
            old = blobs[index]
            new = [_borrowed(each) for each in (value if isinstance(value, Iterable) else [value])]
            blobs[index] = new
        else:
            old, new = [blobs[index]], [_borrowed(value)]
            blobs[index] = new[0]
        for replaced, blob in zip(old, new, strict=False):
            blob.lr_mult, blob.decay_mult = replaced.lr_mult, replaced.decay_mult
        Blob.rebindings += 1

    def __delitem__(self, index: int | slice) -> None:
        del self._layer.blobs[index]
        Blob.rebindings += 1


def _borrowed(parameter: object) -> Blob:
    if not isinstance(parameter, LiveParameter):
        raise TypeError(
            f"Expected a parameter of a layer or a blob from add_blob, but got {type(parameter)}. "
            "To copy values, write blob.data[...] = values."
        )
    if isinstance(parameter._layer, _NoLayer) and parameter._blob.owner is parameter._blob:
        return parameter._blob  # The layer becomes its owner, so that its lr_mult counts.
    blob = Blob(parameter.plain_shape)
    blob.share(parameter._blob)
    return blob


def _as_shape(sizes: Sequence[SupportsIndex]) -> Shape:
    shape = tuple(map(operator.index, sizes))
    if problem := shape_problem(shape):
        raise CupressoError(f"Cannot reshape: {problem}")
    return shape
