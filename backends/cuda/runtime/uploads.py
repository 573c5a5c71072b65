"""Asynchronous copies to the device, which let the host run ahead of the GPU."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CHUNK_BYTES = 2**23
# The pinned memory is a ring buffer. When it is full, the host waits for the oldest copy.
_CHUNKS = 8
# An event costs the host as much as a small copy does, so one stands for several.
_COPIES_FOR_EACH_EVENT = 32
_ALIGNMENT = 512


class _Copies(NamedTuple):
    finished: Any  # an event
    start: int  # the offset of the first in the ring buffer, counted without wrapping around


class Uploader:
    """Stages each array in pinned memory, so the caller may reuse the array at once."""

    def __init__(self, cupy: Any, stream: Any) -> None:
        self._stream, self._size = stream, _CHUNKS * _CHUNK_BYTES
        self._pinned = np.frombuffer(
            cupy.cuda.alloc_pinned_memory(self._size), np.uint8, self._size
        )
        self._in_flight: deque[_Copies] = deque()
        self._start = self._end = self._count = 0  # of the copies that have no event yet

    def upload(self, memory: Any, array: NDArray[Any]) -> None:
        """Enqueue a copy of `array` to `memory`. The stream's device must be current."""
        if array.shape != memory.shape or array.dtype != memory.dtype:
            raise ValueError(
                f"expected {memory.dtype} of shape {memory.shape} "
                f"but got {array.dtype} of shape {array.shape}"
            )
        if array.nbytes > _CHUNK_BYTES:
            step = _CHUNK_BYTES // array.itemsize
            for first in range(0, array.size, step):
                self.upload(memory[first : first + step], array[first : first + step])
        elif array.size:
            staged = self._staging(array.nbytes).view(array.dtype)
            staged[...] = array
            self._send(memory, staged)

    def upload_bytes(self, memory: Any, content: bytes) -> None:
        """Enqueue a copy of at most one chunk. This is the short way, for every training step."""
        staged = self._staging(len(content))
        staged.data[:] = content
        self._send(memory, staged)

    def _send(self, memory: Any, staged: NDArray[Any]) -> None:
        memory.set(staged, stream=self._stream)
        self._count += 1
        if self._count == _COPIES_FOR_EACH_EVENT or self._end - self._start >= _CHUNK_BYTES:
            self._in_flight.append(_Copies(self._stream.record(), self._start))
            self._start, self._count = self._end, 0

    def _staging(self, size: int) -> NDArray[np.uint8]:
        start = self._end + -self._end % _ALIGNMENT
        if start % self._size + size > self._size:
            start += -start % self._size
        self._end = start + size
        self._wait_for_room()
        start %= self._size
        return self._pinned[start : start + size]

    def _wait_for_room(self) -> None:
        waiting = self._in_flight
        while waiting and (waiting[0].start < self._end - self._size or len(waiting) >= _CHUNKS):
            if not (oldest := waiting.popleft()).finished.done:
                oldest.finished.synchronize()
