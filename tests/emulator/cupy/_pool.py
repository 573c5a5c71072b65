"""The accounts of CuPy's memory pool, which keeps freed blocks and cuts new arrays from them.

A block returns to the driver only when no array lies in it, and then only if `free_all_blocks` is
called or an allocation of the pool's own fails.
"""

from dataclasses import dataclass

from ._machine import forbid_under_capture, machine

ALIGNMENT = 512


@dataclass(eq=False)
class _Block:
    size: int
    used: int = 0  # Its free part counts as one piece, which is kinder than the real pool.


class MemoryPool:
    def __init__(self):
        self._blocks = []

    def free_all_blocks(self):
        forbid_under_capture("freeing")
        machine.reserved -= sum(block.size for block in self._blocks if not block.used)
        self._blocks = [block for block in self._blocks if block.used]

    def _take(self, size):
        """Return the block that now holds `size` more bytes: the best fit, or a new one."""
        fitting = [block for block in self._blocks if block.size - block.used >= size]
        if fitting:
            block = min(fitting, key=lambda block: block.size - block.used)
        else:
            if size > machine.free:
                self.free_all_blocks()
            if size > machine.free:
                raise MemoryError(f"Out of memory allocating {size:,} bytes")
            block = _Block(size)
            self._blocks.append(block)
            machine.reserved += size
        block.used += size
        return block


_default_pool = MemoryPool()


def get_default_memory_pool():
    return _default_pool
