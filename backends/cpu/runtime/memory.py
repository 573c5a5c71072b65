"""Host memory that starts on a cache line."""

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 128


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """Return `size` aligned zero bytes. A large block's pages are committed only when touched."""
    block = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]
