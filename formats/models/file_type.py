"""Detects a file's type from its first bytes, so that errors can say what a wrong file is."""

import re

from ...errors import CupressoError
from ...files import StrPath, read_head

# protobuf cannot parse a longer message, here or in Caffe.
MAX_PROTO_BYTES = 1 << 31

HEAD_BYTES = 4096  # enough for every signature

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

_FRAMEWORK_SIGNATURES = {
    "an ONNX model": rb"\x08[\x01-\x1f][\x00-\x7f]{0,300}:[\x80-\xff]{1,4}[\x01-\x7f]\n",
    "a TensorFlow graph": (
        rb"\n.{1,5}\n.[ -~]{1,200}\x12(\x0bPlaceholder|\x05Const)[\x1a\x22\x2a]|\s*node\s*\{"
    ),
    "a TensorFlow Lite model": rb"....TFL3",
    "a PyTorch checkpoint or another pickle": rb"\x80[\x02-\x05]|PK\x03\x04.{26}[ -~]*data\.pkl",
    "a Torch7 model": rb"\x04\0\0\0\x01\0\0\0",
    "a Darknet model": rb"\0\0\0\0[\x01\x02]\0\0\0|(#[^\n]*+\n|\s)*+\[net(work)?\]",
    "an OpenVINO model": rb"<\?xml[^>]*>\s*<net\s",
}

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
    """Return whether the file is HDF5 rather than a binary proto. Raise if it is neither."""
    head = read_head(path, HEAD_BYTES)
    if any(head.startswith(_HDF5_SIGNATURE, offset) for offset in (0, 512, 1024, 2048)):
        return True
    refuse_wrong_file(head, path, expected)
    return False


def refuse_wrong_file(head: bytes, name: StrPath, expected: str) -> None:
    """Raise an error if `head` is clearly not the start of one of Caffe's binary protos."""
    refuse_other_framework(head, name, expected)
    for pattern, fact in _WRONG_FILE_SIGNATURES:
        if re.match(pattern, head):
            raise wrong_kind(name, expected, fact)


def refuse_other_framework(head: bytes, name: StrPath, expected: str) -> None:
    """Raise an error if `head` is the start of another framework's file."""
    for kind, pattern in _FRAMEWORK_SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            raise wrong_kind(name, expected, f"it is {kind}")


def wrong_kind(path: StrPath, expected: str, fact: str) -> CupressoError:
    return CupressoError(f"{path}: expected {expected}, but {fact}.")


def damaged(path: StrPath, expected: str) -> CupressoError:
    return wrong_kind(path, expected, "it is truncated, damaged or a file of another kind")
