"""Arrays that last from one pass to the next: a layer's parameters, and a net's inputs."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ...backends.backend import Backend
from ...backends.ir.expr import Shape
from ...backends.ir.tensor import DType, Tensor, dense_strides
from ...formats.models.blobs import MAX_AXES, MAX_COUNT
from .fillers import Filler
from .synced_memory import SyncedMemory


class Blob:
    """`data` and `diff` are row-major, and start as zeros. They take no memory until used."""

    def __init__(self, shape: Shape, filler: Filler | None = None, dtype: DType = DType.REAL):
        self.shape = shape
        self.filler = filler
        self.is_filled = False
        self.lr_mult = self.decay_mult = 1.0
        self._lender: Blob | None = None
        self._mirrors: tuple[SyncedMemory, SyncedMemory] | None = None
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
            self._lender = self._mirrors = None

    def mirrors(self, backend: Backend) -> tuple[SyncedMemory, SyncedMemory]:
        """The data and the diff for Python. On a CPU they are the very memory."""
        owner = self.owner
        if owner._mirrors is None:
            owner._mirrors = SyncedMemory(), SyncedMemory()
            for mirror, tensor in zip(owner._mirrors, (owner.data, owner.diff), strict=True):
                mirror.adopt(backend, tensor)
        return owner._mirrors

    def send(self, backend: Backend) -> None:
        """Call this before the tensors are read: it takes in what Python has written."""
        if mirrors := self.owner._mirrors:
            mirrors[0].send(backend, self.data)
            mirrors[1].send(backend, self.diff)

    def data_written(self, backend: Backend) -> None:
        if mirrors := self.owner._mirrors:
            mirrors[0].written(backend, self.data)

    def diff_written(self, backend: Backend) -> None:
        if mirrors := self.owner._mirrors:
            mirrors[1].written(backend, self.diff)

    def _shaped(self, memory: Tensor) -> Tensor:
        if memory.shape == self.shape:
            return memory
        return replace(memory, shape=self.shape, strides=dense_strides(self.shape))


def shape_fault(shape: Shape) -> str | None:
    """Why no blob can have this shape, if none can."""
    if len(shape) > MAX_AXES:
        return f"a blob has {len(shape)} axes, but the limit is {MAX_AXES}."
    if min(shape, default=0) < 0:
        return f"the shape {shape} has a negative size."
    if prod(size for size in shape if size) > MAX_COUNT:
        return (
            f"a blob of shape {shape} has more than {MAX_COUNT:,} elements. "
            "Use a smaller batch or image."
        )
    return None
