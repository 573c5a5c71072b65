"""Holds back small uploads and postponed work, so that a step is one upload and one graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..kernels.unpack import MAX_PARTS
from .graphs import Work
from .uploads import Uploader

MAX_PART_WORDS = 2**12
"""The most elements, of 4 bytes each, that an array may have to be held back."""
_MAX_JOINED = 4  # for each work


class Joined(NamedTuple):
    """One graph for an upload's unpacking, the postponed work and the work that ends it."""

    work: Work
    inbox: Any  # the bytes to which the upload goes
    memories: Sequence[Any]  # to which it is unpacked. Their identities are part of the key.


Joiner = Callable[[Sequence[Any], Sequence[Work]], Joined]


class Queue:
    """What waits here reaches the stream in order: first the uploads, and then the work.

    The stream's device must be current, and one thread at a time may call.
    """

    def __init__(self, stream: Any, uploader: Uploader) -> None:
        self._stream, self._uploader = stream, uploader
        self._memories: dict[int, Any] = {}  # by their identity
        self._arrays: dict[int, NDArray[Any]] = {}
        self.postponed: list[Work] = []

    @property
    def is_empty(self) -> bool:
        return not (self._arrays or self.postponed)

    def hold(self, memory: Any, array: NDArray[Any]) -> bool:
        """Take an array that is to fill `memory`, unless the queue must be flushed first."""
        if self.postponed or len(self._arrays) == MAX_PARTS:
            return False
        key = id(memory)
        self._memories[key], self._arrays[key] = memory, array
        return True

    def flush(self) -> None:
        memories, arrays, postponed = self._memories, self._arrays, self.postponed
        self._memories, self._arrays, self.postponed = {}, {}, []
        for memory, array in zip(memories.values(), arrays.values(), strict=True):
            self._uploader.upload(memory, array.reshape(-1))
        for work in postponed:
            work.launch(self._stream)

    def launch(self, work: Work, join: Joiner) -> None:
        """Launch `work` after all that waits. The second time that it is the same, they join."""
        if len(self._arrays) > 1 or self.postponed:
            key = (*self._arrays, *self.postponed)
            if (joined := work.joined.get(key)) is None and key in work.joined:
                memories = list(self._memories.values())
                joined = work.joined[key] = join(memories, [*self.postponed, work])
            if joined is not None:
                packed = b"".join(self._arrays.values())  # type: ignore[arg-type]
                self._memories, self._arrays, self.postponed = {}, {}, []
                if packed:
                    self._uploader.upload_bytes(joined.inbox, packed)
                joined.work.launch(self._stream)
                return
            if len(work.joined) == _MAX_JOINED:
                work.joined.clear()
            if work.graph is not None:
                work.joined[key] = None
        self.flush()
        work.launch(self._stream)
