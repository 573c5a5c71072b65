"""Copies to the device that wait for nothing, so that the host can run ahead of the GPU."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Together these bound the pinned memory in use, and how far ahead the host can get.
_CHUNK_BYTES = 2**23
_MAX_IN_FLIGHT = 16


class _Copy(NamedTuple):
    finished: Any  # an event
    source: NDArray[Any]  # held so that CuPy's pool does not hand it out while the GPU reads it


class Uploader:
    """Stages each array in pinned memory, which frees the caller's array at once."""

    def __init__(self, cupy: Any, stream: Any) -> None:
        self._cupy = cupy
        self._stream = stream
        self._in_flight: deque[_Copy] = deque()

    def upload(self, memory: Any, array: NDArray[Any]) -> None:
        """The stream's device must be current."""
        if array.shape != memory.shape or array.dtype != memory.dtype:
            raise ValueError(
                f"expected {memory.dtype} of shape {memory.shape} "
                f"but got {array.dtype} of shape {array.shape}"
            )
        step = _CHUNK_BYTES // array.itemsize
        for start in range(0, array.size, step):
            self._retire()
            chunk = array[start : start + step]
            pinned = self._cupy.cuda.alloc_pinned_memory(chunk.nbytes)
            staged = np.frombuffer(pinned, chunk.dtype, chunk.size)
            staged[...] = chunk
            memory[start : start + chunk.size].set(staged, stream=self._stream)
            self._in_flight.append(_Copy(self._stream.record(), staged))

    def _retire(self) -> None:
        if len(self._in_flight) >= _MAX_IN_FLIGHT:
            self._in_flight[0].finished.synchronize()
        while self._in_flight and self._in_flight[0].finished.done:
            self._in_flight.popleft()
