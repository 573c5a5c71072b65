"""Arrays that last from one pass to the next: a layer's parameters, and a net's inputs."""

from __future__ import annotations

from math import prod
from typing import ClassVar

from ...backends.backend import Backend
from ...backends.deferred import DeferredPlan
from ...backends.ir.expr import Shape
from ...backends.ir.tensor import DType, Tensor, dense_strides
from ...formats.models.blobs import MAX_AXES, MAX_COUNT
from .fillers import Filler
from .synced_memory import Array, ParameterMemory


class Blob:
    """`data` and `diff` are row-major, and start as zeros. They take no memory until used."""

    rebindings: ClassVar[int] = 0
    """Counts how often any parameter has moved to other memory, which can make plans stale."""

    def __init__(self, shape: Shape, filler: Filler | None = None, dtype: DType = DType.REAL):
        self.shape = shape
        self.filler = filler
        self.is_filled = False
        self.lr_mult = self.decay_mult = 1.0
        self.deferred_update: DeferredPlan | None = None  # It may outlive the solver.
        self._lender: Blob | None = None
        self._is_shared = False  # whether others know its memory
        self._arrays: dict[bool, ParameterMemory] = {}
        self._data = Tensor.dense(shape, dtype, persistent=True)
        self._diff = Tensor.dense(shape, persistent=True)
        self._capacity = self.size

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def owner(self) -> Blob:
        """Return the blob that holds the memory: this one, unless it shares another's."""
        return self._lender.owner if self._lender else self

    @property
    def data(self) -> Tensor:
        return self._shaped(self.owner._data)

    @property
    def diff(self) -> Tensor:
        return self._shaped(self.owner._diff)

    def share(self, other: Blob) -> None:
        """Use the memory of `other` from now on, perhaps under another shape."""
        if other.owner is not self.owner:
            self._lender, other.owner._is_shared = other, True
            Blob.rebindings += 1

    def move(self, data: Tensor, diff: Tensor) -> None:
        """Switch to other memory, which must already hold the contents."""
        self._data, self._diff, self._is_shared = data, diff, True
        self._capacity = data.size
        self._arrays = {key: array for key, array in self._arrays.items() if array.is_held}
        for is_diff, array in self._arrays.items():
            array.move(diff if is_diff else data)
        Blob.rebindings += 1

    def reshape(self, shape: Shape) -> None:
        """Change the shape. As in Caffe, the memory and its contents stay if they fit."""
        self.shape = shape
        if self.size <= self.owner._capacity:
            return
        self._capacity = self.size
        if self._lender or self._is_shared:
            self._data = Tensor.dense(shape, self.owner._data.buffer.dtype, persistent=True)
            self._diff = Tensor.dense(shape, persistent=True)
            self._lender, self._is_shared, self._arrays = None, False, {}
        else:  # The buffers stay the same, so plans with symbolic sizes still fit.
            self._data, self._diff = self.data, self.diff
            for tensor in (self._data, self._diff):
                tensor.buffer.reserve(self.size)

    def array(self, backend: Backend, is_diff: bool) -> Array:
        """Return the data or the diff as a live array."""
        owner = self.owner
        if is_diff not in owner._arrays:
            owner._arrays[is_diff] = ParameterMemory(
                backend, owner._diff if is_diff else owner._data
            )
            owner._is_shared = True
        return owner._arrays[is_diff].array(self.shape)

    def _shaped(self, memory: Tensor) -> Tensor:
        if memory.shape == self.shape:
            return memory
        return memory.view(self.shape, dense_strides(self.shape))


def shape_problem(shape: Shape) -> str | None:
    """Return why no blob can have this shape, or None if it is valid."""
    if len(shape) > MAX_AXES:
        return f"a blob has {len(shape)} axes, but the limit is {MAX_AXES}."
    if any(size < 0 for size in shape):
        return f"the shape {shape} has a negative size."
    if prod(size for size in shape if size) > MAX_COUNT:
        return (
            f"a blob of shape {shape} has more than {MAX_COUNT:,} elements. "
            "Use a smaller batch or image."
        )
    return None
