"""Threads that decode images. Pillow and NumPy let go of the interpreter while they work."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from ..backends.cores import usable_cores

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

# Beyond this, the threads only queue for the interpreter.
_MAX_THREADS = 16


def decode_all(decode: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> list[ResultT]:
    """`decode` of each item, in order. If several fail, the first one's error is raised."""
    share = -(-len(items) // _thread_count())
    if share == len(items):
        return list(map(decode, items))
    shares = [items[start : start + share] for start in range(0, len(items), share)]
    parts = _pool(os.getpid()).map(lambda part: list(map(decode, part)), shares)
    return [result for part in parts for result in part]


@cache
def _thread_count() -> int:
    return min(usable_cores(), _MAX_THREADS)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_THREADS, "cupresso-decoder")
