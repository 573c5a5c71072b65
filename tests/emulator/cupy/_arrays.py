"""Device arrays: flat, with no arithmetic and no implicit way to the host."""

import ctypes
import weakref

import numpy as np

from ._machine import (
    Fault,
    current,
    current_stream,
    expect_device,
    forbid_under_capture,
    machine,
)
from ._pool import ALIGNMENT, get_default_memory_pool


class _Allocation:
    """Alive while the product holds an array in it. Queued work holds only the bytes."""

    def __init__(self, size):
        forbid_under_capture("allocation")
        machine.allocations += 1
        current_stream()  # CuPy's pool is safe only for memory that stays on its stream
        self.device = current.device
        self._rounded = size + -size % ALIGNMENT
        self._block = get_default_memory_pool()._take(self._rounded)
        self.size = size
        machine.allocated += size
        block = np.full(size + ALIGNMENT, 0xFF, np.uint8)  # NaN, or -1
        self.bytes = block[-block.ctypes.data % ALIGNMENT :][:size]

    def __del__(self):
        if hasattr(self, "size"):
            machine.allocated -= self.size
            self._block.used -= self._rounded


class MemoryPointer:
    def __init__(self, _array):
        self._array = _array

    def copy_from_device_async(self, src, size, stream=None):
        target, source = (each._array._host.view(np.uint8) for each in (self, src))
        if size > min(target.size, source.size):
            raise Fault("copy out of bounds")
        self._array._copy_stream(stream)._enqueue(lambda: np.copyto(target[:size], source[:size]))

    def memset_async(self, value, size, stream=None):
        if size > self._array._host.nbytes:
            raise Fault("memset out of bounds")
        chosen = self._array._host.view(np.uint8)[:size]
        self._array._copy_stream(stream)._enqueue(lambda: chosen.fill(value))


class ndarray:
    __array_ufunc__ = None

    def __init__(self, _host, _allocation):
        self._host = _host
        self._allocation = _allocation

    @property
    def shape(self):
        return self._host.shape

    @property
    def size(self):
        return self._host.size

    @property
    def dtype(self):
        return self._host.dtype

    @property
    def data(self):
        return MemoryPointer(self)

    def __array__(self, dtype=None, copy=None):
        raise Fault("implicit copy to the host")

    def __bool__(self):
        raise Fault("implicit copy to the host")

    def __getitem__(self, index):
        if not isinstance(index, slice) or index.step is not None:
            raise Fault("a kernel would ignore the strides of this view")
        return ndarray(self._host[index], self._allocation)

    def view(self, dtype=None):
        return ndarray(self._host.view(dtype), self._allocation)

    def get(self, stream=None, blocking=True):
        stream = self._copy_stream(stream)
        result, source = np.empty_like(self._host), self._host
        stream._enqueue(lambda: np.copyto(result, source))
        if blocking:
            stream.synchronize()
        return result

    def set(self, arr, stream=None):
        """Reads `arr` only when the stream gets there, as a copy from pinned memory does."""
        if type(arr) is not np.ndarray or (arr.dtype, arr.shape) != (self.dtype, self.shape):
            raise Fault("set() needs a NumPy array of the same dtype and shape")
        machine.uploads += 1
        owner = arr
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.obj if isinstance(owner, memoryview) else owner.base
        source, target = arr, self._host
        if hasattr(owner, "_bytes"):  # Queued work does not keep pinned memory out of the pool.
            start = arr.ctypes.data - owner._bytes.ctypes.data
            source = owner._bytes[start : start + arr.nbytes].view(arr.dtype)
        self._copy_stream(stream)._enqueue(lambda: np.copyto(target, source))

    def _copy_stream(self, stream):
        stream = current_stream() if stream is None else stream
        expect_device(self._allocation.device, "memory")
        if stream._captured is not None:
            raise Fault("copy under capture")
        return stream


def empty(shape, dtype=float):
    allocation = _Allocation(shape * np.dtype(dtype).itemsize)
    return ndarray(allocation.bytes.view(dtype), allocation)


def alloc_pinned_memory(size):
    """An object with the buffer protocol. Once dropped it is overwritten, as by its next user."""
    forbid_under_capture("allocation")
    machine.allocations += 1
    block = np.zeros(size, np.uint8)
    pinned = (ctypes.c_ubyte * size).from_buffer(block)
    pinned._bytes = block
    weakref.finalize(pinned, block[: 1 << 20].fill, 0xFF)
    return pinned
