"""Arrays as BlobProto messages, and the mean file, which is one such message."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ..errors import CupressoError
from ..protos import caffe_pb2 as pb
from ..protos import skim_pb2 as skim
from ..protos.files import StrPath, read_file
from .atomic import write_file
from .kinds import MAX_PROTO_BYTES, damaged, is_hdf5, wrong_kind

MAX_AXES = 32
MAX_COUNT = (1 << 31) - 1

_MEAN = "a mean file (.binaryproto)"


@dataclass(frozen=True)
class StoredBlob:
    """An array as a file holds it. A `legacy` shape came from num, channels, height and width."""

    data: NDArray[np.float32]
    diff: NDArray[np.float32] | None = None
    legacy: bool = False

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether Caffe would load this into a blob of `shape`."""
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        return self.data.shape == (*padding, *shape)


def from_proto(proto: pb.BlobProto) -> StoredBlob:
    """The error for a malformed blob names no place, which the caller has to add."""
    legacy = any(proto.HasField(axis) for axis in ("num", "channels", "height", "width"))
    shape = (
        (proto.num, proto.channels, proto.height, proto.width) if legacy else tuple(proto.shape.dim)
    )
    sizes = [size for size in shape if size]
    if len(shape) > MAX_AXES or min(sizes, default=0) < 0 or math.prod(sizes) > MAX_COUNT:
        raise CupressoError(f"a blob has the impossible shape {shape[: MAX_AXES + 1]}.")
    arrays = skim.BlobArrays.FromString(proto.SerializeToString())
    data = _array(arrays.data, arrays.double_data, shape)
    has_diff = arrays.HasField("diff") or arrays.HasField("double_diff")
    diff = _array(arrays.diff, arrays.double_diff, shape) if has_diff else None
    return StoredBlob(data, diff, legacy)


def to_proto(blob: StoredBlob) -> pb.BlobProto:
    arrays = skim.BlobArrays(data=_packed(blob.data))
    if blob.diff is not None:
        arrays.diff = _packed(blob.diff)
    proto = pb.BlobProto.FromString(arrays.SerializeToString())
    if blob.legacy:
        proto.num, proto.channels, proto.height, proto.width = blob.data.shape
    else:
        proto.shape.dim.extend(blob.data.shape)
    return proto


def check_proto_size(path: StrPath, blobs: Sequence[StoredBlob]) -> None:
    """Refuse to write a binary proto that nothing could read back."""
    size = sum(blob.data.size * (4 if blob.diff is None else 8) for blob in blobs)
    if size > MAX_PROTO_BYTES - (16 << 20):  # Leaves room for names and layer definitions.
        raise CupressoError(
            f"{path}: {size >> 20} MiB of arrays do not fit in a binary proto, which ends at "
            f"{MAX_PROTO_BYTES >> 20} MiB. Set snapshot_format: HDF5."
        )


def read_array(path: StrPath, kind: str) -> NDArray[np.float32]:
    """A file of one BlobProto. `kind` says in an error what the file should have been."""
    if is_hdf5(path, kind):
        raise wrong_kind(path, kind, "it is an HDF5 file")
    content = read_file(path, MAX_PROTO_BYTES)
    if content.startswith(b"\x93NUMPY"):
        raise wrong_kind(path, kind, "it is a NumPy file")
    try:
        return from_proto(pb.BlobProto.FromString(content)).data
    except (DecodeError, CupressoError) as error:
        raise damaged(path, kind) from error


def read_mean(path: StrPath) -> NDArray[np.float32]:
    """The mean image, of shape (C, H, W)."""
    mean = read_array(path, _MEAN)
    if mean.ndim == 4 and len(mean) == 1:
        return mean.reshape(mean.shape[1:])
    if mean.ndim != 3:
        raise CupressoError(f"{path}: expected a mean of shape (1, C, H, W), got {mean.shape}.")
    return mean


def write_mean(path: StrPath, array: NDArray[Any]) -> None:
    """Save a mean image of shape (C, H, W)."""
    blob = StoredBlob(array.astype(np.float32)[np.newaxis], legacy=True)
    write_file(path, to_proto(blob).SerializeToString())


def _array(singles: bytes, doubles: bytes, shape: tuple[int, ...]) -> NDArray[np.float32]:
    values = np.frombuffer(doubles, "<f8") if doubles else np.frombuffer(singles, "<f4")
    if values.size != math.prod(shape):
        raise CupressoError(
            f"a blob of shape {shape} needs {math.prod(shape)} values, but has {values.size}."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32).reshape(shape)


def _packed(array: NDArray[np.float32]) -> bytes:
    return np.asarray(array, "<f4").tobytes()
