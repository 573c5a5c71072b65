"""Host memory that starts on a cache line."""

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 128


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """`size` bytes. The system provides a large block's pages only as they are touched."""
    block = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]
