"""Blobs as Python sees them: in pycaffe, and in the layers that run on the host."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from math import prod
from typing import SupportsIndex, overload

from ..backends.expr import Shape
from ..errors import CupressoError
from .blob import Blob, shape_fault
from .layer import Layer
from .mirror import Array, Mirror


class LiveBlob(ABC):
    """`data` and `diff` are C-contiguous, writable and live: the next pass overwrites them."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    def data(self) -> Array:
        return self._mirrors()[0].array(self.shape)

    @property
    def diff(self) -> Array:
        return self._mirrors()[1].array(self.shape)

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def num(self) -> int:
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        return self._legacy_size(3)

    def reshape(self, *sizes: SupportsIndex) -> None:
        """Takes the sizes one by one, as in `blob.reshape(*array.shape)`."""
        self._set_shape(_as_shape(sizes))

    def __repr__(self) -> str:
        return f"<Blob of shape {self.shape}>"

    @abstractmethod
    def _mirrors(self) -> Sequence[Mirror]: ...

    @abstractmethod
    def _set_shape(self, shape: Shape) -> None: ...

    def _legacy_size(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise CupressoError(f"A blob of shape {self.shape} has more than 4 axes. Use .shape.")
        return (*self.shape, 1, 1, 1, 1)[axis]


class NamedBlob(LiveBlob):
    """All that goes by one name in a net: a top, and what in-place layers make of it."""

    def __init__(self) -> None:
        self.data_mirror, self.diff_mirror = Mirror(), Mirror()
        self._shape: Shape = (0,)

    @property
    def shape(self) -> Shape:
        return self._shape

    def _mirrors(self) -> Sequence[Mirror]:
        return self.data_mirror, self.diff_mirror

    def _set_shape(self, shape: Shape) -> None:
        self._shape = shape


class LiveParameter(LiveBlob):
    def __init__(self, layer: Layer, blob: Blob) -> None:
        self._layer, self._blob = layer, blob

    @property
    def shape(self) -> Shape:
        return self._blob.shape

    def _mirrors(self) -> Sequence[Mirror]:
        return self._blob.mirrors(self._layer.backend)

    def _set_shape(self, shape: Shape) -> None:
        self._blob.reshape(shape)


class LiveParameters(Sequence[LiveParameter]):
    """A layer's `blobs`."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def add_blob(self, *sizes: SupportsIndex) -> None:
        """Appends a parameter full of zeros."""
        self._layer.blobs.append(Blob(_as_shape(sizes)))
        self._layer.blobs[-1].is_filled = True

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


def _as_shape(sizes: Sequence[SupportsIndex]) -> Shape:
    shape = tuple(map(operator.index, sizes))
    if fault := shape_fault(shape):
        raise CupressoError(f"Cannot reshape: {fault}")
    return shape
