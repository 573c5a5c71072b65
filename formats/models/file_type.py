"""Tell from its first bytes what a file is, so that a wrong one can be named."""

import re

from ...errors import CupressoError
from ...files import StrPath, read_head

# protobuf cannot parse a longer message, here or in Caffe.
MAX_PROTO_BYTES = 1 << 31

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

_WRONG_FILE_SIGNATURES = [
    (rb"\Z", "it is empty"),
    (rb"version https://git-lfs", "it is a Git LFS pointer. Fetch the file with `git lfs pull`"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)",
        "it is an HTML page. Download the raw file, not the page that shows it",
    ),
    (rb"PK\x03\x04|\x1f\x8b\x08", "it is a zip or gzip archive. Unpack it first"),
    (
        rb"[^\x00-\x08\x0e-\x1f]{8,}\Z",
        "it is a text file, such as a prototxt. Check the order of the arguments",
    ),
]


def is_hdf5(path: StrPath, expected: str) -> bool:
    """Whether the file is HDF5 rather than a binary proto. Refuses one that is plainly neither."""
    head = read_head(path, 4096)
    if any(head.startswith(_HDF5_SIGNATURE, offset) for offset in (0, 512, 1024, 2048)):
        return True
    for pattern, fact in _WRONG_FILE_SIGNATURES:
        if re.match(pattern, head):
            raise wrong_kind(path, expected, fact)
    return False


def wrong_kind(path: StrPath, expected: str, fact: str) -> CupressoError:
    return CupressoError(f"{path}: expected {expected}, but {fact}.")


def damaged(path: StrPath, expected: str) -> CupressoError:
    return wrong_kind(path, expected, "it is truncated, damaged or a file of another kind")
