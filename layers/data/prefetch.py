"""Prepares the next batch on another thread while a step runs."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Generic, TypeVar

PositionT = TypeVar("PositionT")
BatchT = TypeVar("BatchT")


@cache
def _readers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(4, "cupresso-reader")


class Prefetcher(Generic[PositionT, BatchT]):
    """Prefetches batches. `read(position)` returns a batch and the next position, and is pure.

    So `position` counts only the batches taken, and discarding a prefetched batch does no harm.
    """

    def __init__(self, read: Callable[[PositionT], tuple[BatchT, PositionT]], start: PositionT):
        self._read = read
        self.seek(start)

    def seek(self, position: PositionT) -> None:
        self.position = position
        self._pending: dict[int, Future[tuple[BatchT, PositionT]]] = {}

    def take(self) -> BatchT:
        future = self._pending.pop(os.getpid(), None)
        batch, self.position = future.result() if future else self._read(self.position)
        return batch

    def start_next(self) -> None:
        self._pending = {os.getpid(): _readers(os.getpid()).submit(self._read, self.position)}

    def wait(self) -> None:
        """Wait until no thread is reading, so that the source can be closed."""
        if future := self._pending.pop(os.getpid(), None):
            wait([future])
