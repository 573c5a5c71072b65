"""Keeps the C library from returning each batch's memory to the system."""

import numpy as np

# glibc adapts to blocks of less than 32 MiB.
_MAX_BLOCK_BYTES = 31 << 20


def keep_freed_memory(size: int = _MAX_BLOCK_BYTES) -> None:
    """Let the heap keep about twice `size` free bytes, so that the next batch causes no page fault.

    glibc keeps twice the largest block that has been freed so far: see M_MMAP_THRESHOLD in
    mallopt(3). This block is never touched, so it takes no memory, and a user's own setting stays.
    """
    np.empty(min(size, _MAX_BLOCK_BYTES), np.uint8)
