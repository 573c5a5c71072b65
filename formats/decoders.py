"""Threads that decode images. Pillow and NumPy release the GIL while they work."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from ..backends.cores import usable_cores

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

# More threads than this only wait for the GIL.
_MAX_THREADS = 16


def decode_all(decode: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> list[ResultT]:
    """Apply `decode` to each item in parallel. If several fail, raise the first one's error."""
    size = -(-len(items) // _thread_count())
    if size == len(items):
        return list(map(decode, items))
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    parts = _pool(os.getpid()).map(lambda chunk: list(map(decode, chunk)), chunks)
    return [result for part in parts for result in part]


@cache
def _thread_count() -> int:
    return min(usable_cores(), _MAX_THREADS)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return a separate pool for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_THREADS, "cupresso-decoder")
