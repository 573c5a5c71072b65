"""Arrays that last from one pass to the next: a layer's parameters, and a net's inputs."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ..backends.expr import Shape
from ..backends.tensor import DType, Tensor, dense_strides
from .fillers import Filler


class Blob:
    """`data` and `diff` are row-major, and start as zeros. They take no memory until used."""

    def __init__(self, shape: Shape, filler: Filler | None = None, dtype: DType = DType.REAL):
        self.shape = shape
        self.filler = filler
        self.is_filled = False
        self.lr_mult = self.decay_mult = 1.0
        self._lender: Blob | None = None
        self._data = Tensor.dense(shape, dtype, persistent=True)
        self._diff = Tensor.dense(shape, persistent=True)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def owner(self) -> Blob:
        """The blob that holds the memory: this one, unless it shares another's."""
        return self._lender.owner if self._lender else self

    @property
    def data(self) -> Tensor:
        return self._shaped(self.owner._data)

    @property
    def diff(self) -> Tensor:
        return self._shaped(self.owner._diff)

    def share(self, other: Blob) -> None:
        """From now on this is `other` under another name, and perhaps another shape."""
        if other.owner is not self.owner:
            self._lender = other

    def move(self, data: Tensor, diff: Tensor) -> None:
        """Adopts other memory, without its contents."""
        self._data, self._diff = data, diff

    def reshape(self, shape: Shape) -> None:
        """Keeps the memory and its contents unless it is too small, as Caffe does."""
        self.shape = shape
        if self.size > self.owner._data.size:
            self._data = Tensor.dense(shape, self.owner._data.buffer.dtype, persistent=True)
            self._diff = Tensor.dense(shape, persistent=True)
            self._lender = None

    def _shaped(self, memory: Tensor) -> Tensor:
        if memory.shape == self.shape:
            return memory
        return replace(memory, shape=self.shape, strides=dense_strides(self.shape))
