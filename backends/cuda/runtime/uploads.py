"""Asynchronous copies to the device, which let the host run ahead of the GPU."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CHUNK_BYTES = 2**23
# The pinned memory is a ring buffer. When it is full, the host waits for the oldest copy.
_CHUNKS = 8
_MAX_COPIES = 256
_ALIGNMENT = 512


class _Copy(NamedTuple):
    finished: Any  # an event
    start: int  # the offset in the ring buffer, counted without wrapping around


class Uploader:
    """Stages each array in pinned memory, so the caller may reuse the array at once."""

    def __init__(self, cupy: Any, stream: Any) -> None:
        self._stream, self._size = stream, _CHUNKS * _CHUNK_BYTES
        self._pinned = cupy.cuda.alloc_pinned_memory(self._size)
        self._in_flight: deque[_Copy] = deque()
        self._end = 0

    def upload(self, memory: Any, array: NDArray[Any]) -> None:
        """Enqueue a copy of `array` to `memory`. The stream's device must be current."""
        if array.shape != memory.shape or array.dtype != memory.dtype:
            raise ValueError(
                f"expected {memory.dtype} of shape {memory.shape} "
                f"but got {array.dtype} of shape {array.shape}"
            )
        step = _CHUNK_BYTES // array.itemsize
        for first in range(0, array.size, step):
            chunk = array[first : first + step]
            start = self._reserve(chunk.nbytes)
            staged = np.frombuffer(self._pinned, chunk.dtype, chunk.size, start % self._size)
            staged[...] = chunk
            memory[first : first + chunk.size].set(staged, stream=self._stream)
            self._in_flight.append(_Copy(self._stream.record(), start))

    def _reserve(self, size: int) -> int:
        start = self._end + -self._end % _ALIGNMENT
        if start % self._size + size > self._size:
            start += -start % self._size
        self._end, waiting = start + size, self._in_flight
        while waiting and (
            waiting[0].start < self._end - self._size or len(waiting) >= _MAX_COPIES
        ):
            if not (oldest := waiting.popleft()).finished.done:
                oldest.finished.synchronize()
        return start
