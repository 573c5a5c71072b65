"""CIFAR-10's binary batches: for each image a label byte, then the red, green and blue planes."""

import numpy as np
from numpy.typing import NDArray

from ...files import StrPath, read_file
from ..models.file_type import wrong_kind

MAX_BYTES = 1 << 31

_SHAPE = (3, 32, 32)
_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, _SHAPE)])


def read_cifar_batch(path: StrPath) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return RGB images of shape (N, 3, 32, 32), and N labels."""
    content = read_file(path, MAX_BYTES)
    if not content or len(content) % _RECORD.itemsize:
        fact = f"its {len(content)} bytes are not whole records of {_RECORD.itemsize}"
        raise wrong_kind(path, "a batch of CIFAR-10's binary version", fact)
    records = np.frombuffer(content, _RECORD)
    return records["image"], records["label"]
