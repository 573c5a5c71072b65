"""Says when a kernel may move several neighbouring elements in one instruction."""

from collections.abc import Iterable

from ...ir.loop import RowBuffer
from ...ir.tensor import DType, Tensor

LANES = 4
"""The elements that a thread takes at once. That many floats are the widest access, 128 bits."""

ELEMENT_BYTES = {DType.REAL: 4, DType.BFLOAT16: 2, DType.INT: 4, DType.BYTE: 1}


def is_aligned(view: Tensor, lanes: int, strides: Iterable[int] = ()) -> bool:
    """Return whether the view's start and all `strides` are multiples of `lanes` elements.

    A buffer starts aligned for any vector, unless a loop moves it along the rows of a tensor.
    """
    offsets = [view.offset, *strides]
    if isinstance(view.buffer, RowBuffer) and (rows := view.buffer.rows) is not None:
        offsets += [rows[0].lowest, rows.strides[0]]
    return all(offset % lanes == 0 for offset in offsets)
