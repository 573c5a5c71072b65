"""MNIST's IDX files, gzipped or not."""

import gzip
import io
import math
import struct
import zlib

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ...files import StrPath, read_file
from ..models.file_type import damaged, wrong_kind

MAX_BYTES = 1 << 33

_UNSIGNED_BYTES = b"\x00\x00\x08"
_KINDS = {1: "MNIST labels", 3: "MNIST images"}


def read_mnist(
    images_path: StrPath, labels_path: StrPath
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return images of shape (N, 1, H, W), and N labels."""
    images, labels = _read(images_path, axes=3), _read(labels_path, axes=1)
    if len(images) != len(labels):
        raise CupressoError(
            f"{images_path} holds {len(images)} images, but {labels_path} {len(labels)} labels. "
            "Give two files of the same set."
        )
    return images[:, np.newaxis], labels


def _read(path: StrPath, axes: int) -> NDArray[np.uint8]:
    expected = _KINDS[axes]
    content = read_file(path, MAX_BYTES)
    raw = io.BytesIO(content)
    file = gzip.GzipFile(fileobj=raw) if content.startswith(b"\x1f\x8b") else raw
    try:
        magic = file.read(4)
        if magic[:3] != _UNSIGNED_BYTES or len(magic) < 4 or magic[3] not in _KINDS:
            raise wrong_kind(path, expected, "it is not an IDX file of bytes")
        if magic[3] != axes:
            fact = f"it holds {_KINDS[magic[3]]}. Images come first, then labels"
            raise wrong_kind(path, expected, fact)
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        if not 0 < math.prod(shape) <= MAX_BYTES:
            raise wrong_kind(path, expected, f"it has the impossible shape {shape}")
        if file is raw:
            return np.frombuffer(content, np.uint8, math.prod(shape), raw.tell()).reshape(shape)
        values = file.read(math.prod(shape))
        file.read(1)  # gzip checks its CRC only at the end.
        return np.frombuffer(values, np.uint8).reshape(shape)
    except (EOFError, OSError, ValueError, struct.error, zlib.error) as error:
        raise damaged(path, expected) from error
