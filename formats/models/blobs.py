"""Arrays as BlobProto messages, and the mean file, which is one such message."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ...errors import CupressoError
from ...files import StrPath, read_file
from ...protos import caffe_pb2 as pb
from ...protos import partial_messages_pb2 as partial_pb
from ..atomic import write_file
from . import wire
from .file_type import MAX_PROTO_BYTES, damaged, is_hdf5, wrong_kind

MAX_AXES = 32
MAX_COUNT = (1 << 31) - 1

_MEAN = "a mean file (.binaryproto)"
_ARRAYS = ("data", "diff", "double_data", "double_diff")
_RAW_ARRAYS = ("raw_data", "raw_diff")
# A blob of C3D 1.0 starts with five integers, its fields 1 to 5. Caffe's has at most four.
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_VOLUME = re.compile(b"".join(re.escape(bytes([n << 3])) + _VARINT for n in range(1, 6)))
_RAW_TYPES: dict[int, np.dtype[Any]] = {
    pb.BlobProto.DOUBLE: np.dtype("<f8"),
    pb.BlobProto.FLOAT: np.dtype("<f4"),
    pb.BlobProto.FLOAT16: np.dtype("<f2"),
    pb.BlobProto.INT: np.dtype("<i4"),
    pb.BlobProto.UINT: np.dtype("<u4"),
}


@dataclass(frozen=True)
class StoredBlob:
    """An array as a file holds it. A `legacy` shape came from num, channels, height and width."""

    data: NDArray[np.float32]
    diff: NDArray[np.float32] | None = None
    legacy: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def has_diff(self) -> bool:
        return self.diff is not None

    def chunks(self, of_diff: bool = False) -> Iterator[NDArray[np.float32]]:
        """Yield the values in order, as flat, contiguous, little-endian arrays."""
        yield np.ascontiguousarray(self.diff if of_diff else self.data, "<f4").reshape(-1)

    def is_finite(self) -> bool:
        # The extremes show any NaN or infinity, and need no array of truth values.
        return all(np.isfinite([x.min(initial=0), x.max(initial=0)]).all() for x in self.chunks())

    def fits(self, shape: Sequence[int]) -> bool:
        """Return whether Caffe would load this into a blob of `shape`."""
        # Old versions pad every shape to four axes, and C3D pads to five.
        is_padded = self.legacy or len(self.shape) == 5
        padding = (1,) * (len(self.shape) - len(shape)) if is_padded else ()
        return self.shape == (*padding, *shape)


def from_proto(proto: pb.BlobProto) -> StoredBlob:
    return decode_blob(memoryview(proto.SerializeToString()))


def decode_blob(content: memoryview) -> StoredBlob:
    """Decode a BlobProto. Its arrays are views of `content` where possible.

    The caller adds the file's name to the error for a malformed blob.
    """
    if _VOLUME.match(content):
        return _decode_volume(content)
    proto, runs = wire.parse_around(pb.BlobProto, content, *_ARRAYS, *_RAW_ARRAYS)
    legacy = any(proto.HasField(axis) for axis in ("num", "channels", "height", "width"))
    shape = (
        (proto.num, proto.channels, proto.height, proto.width) if legacy else tuple(proto.shape.dim)
    )
    _check_shape(shape)
    rest = partial_pb.BlobArrays.FromString(proto.SerializeToString())
    packed = {name: _joined([*runs[name], memoryview(getattr(rest, name))]) for name in _ARRAYS}
    for name in _RAW_ARRAYS:  # Of several values of such a field, the last one counts.
        is_parsed = getattr(proto, name) or not runs[name]
        packed[name] = memoryview(getattr(proto, name)) if is_parsed else runs[name][-1]

    def array(name: str) -> NDArray[np.float32]:
        if packed[f"double_{name}"]:
            return _array(packed[f"double_{name}"], np.dtype("<f8"), shape)
        if packed[f"raw_{name}"] and not packed[name]:
            return _array(packed[f"raw_{name}"], raw_type(proto, name), shape)
        return _array(packed[name], np.dtype("<f4"), shape)

    has_diff = packed["diff"] or packed["double_diff"] or packed["raw_diff"]
    return StoredBlob(array("data"), array("diff") if has_diff else None, legacy)


def _decode_volume(content: memoryview) -> StoredBlob:
    proto, runs = wire.parse_around(partial_pb.VolumeBlob, content, "data")
    shape = proto.num, proto.channels, proto.length, proto.height, proto.width
    _check_shape(shape)
    values = _joined([*runs["data"], memoryview(proto.data)])
    return StoredBlob(_array(values, np.dtype("<f4"), shape))


def _check_shape(shape: tuple[int, ...]) -> None:
    sizes = [size for size in shape if size]
    if len(shape) > MAX_AXES or min(sizes, default=0) < 0 or math.prod(sizes) > MAX_COUNT:
        raise CupressoError(f"a blob has the impossible shape {shape[: MAX_AXES + 1]}.")


def raw_type(proto: pb.BlobProto, name: str) -> np.dtype[Any]:
    """Return the type of the numbers in `raw_data` or `raw_diff`. `name` is "data" or "diff"."""
    return _RAW_TYPES[getattr(proto, f"raw_{name}_type")]


def encode_blob(blob: StoredBlob) -> wire.Encoded:
    """Encode a BlobProto lazily: the arrays are read only while it is written."""
    proto = pb.BlobProto()
    if blob.legacy:
        proto.num, proto.channels, proto.height, proto.width = blob.shape
    elif blob.shape:  # Caffe gives a scalar no shape, and OpenCV refuses an empty one.
        proto.shape.dim.extend(blob.shape)
    arrays = {proto.DATA_FIELD_NUMBER: blob.chunks()}
    if blob.has_diff:
        arrays[proto.DIFF_FIELD_NUMBER] = blob.chunks(of_diff=True)
    size = 4 * math.prod(blob.shape)
    fields = [
        wire.field(number, wire.Encoded(size, (chunk.data for chunk in chunks)))
        for number, chunks in arrays.items()
        if size
    ]
    return wire.joined(*fields, wire.encoded(proto))


def to_proto(blob: StoredBlob) -> pb.BlobProto:
    return pb.BlobProto.FromString(b"".join(encode_blob(blob).pieces))


def stored_size(blobs: Iterable[StoredBlob]) -> int:
    """Return the number of bytes that the arrays take in a file."""
    return sum(math.prod(blob.shape) * (8 if blob.has_diff else 4) for blob in blobs)


def check_proto_size(path: StrPath, blobs: Sequence[StoredBlob]) -> None:
    """Refuse to write a binary proto that nothing could read back."""
    size = stored_size(blobs)
    if size > MAX_PROTO_BYTES - (16 << 20):  # Leaves room for names and layer definitions.
        raise CupressoError(
            f"{path}: {size >> 20} MiB of arrays do not fit in a binary proto, which ends at "
            f"{MAX_PROTO_BYTES >> 20} MiB. Set snapshot_format: HDF5."
        )


def read_array(path: StrPath, kind: str) -> NDArray[np.float32]:
    """Read a file of one BlobProto. `kind` describes the expected file in error messages."""
    if is_hdf5(path, kind):
        raise wrong_kind(path, kind, "it is an HDF5 file")
    content = read_file(path, MAX_PROTO_BYTES)
    if content.startswith(b"\x93NUMPY"):
        raise wrong_kind(path, kind, "it is a NumPy file")
    try:
        return decode_blob(memoryview(content)).data
    except (DecodeError, CupressoError) as error:
        raise damaged(path, kind) from error


def read_mean(path: StrPath, may_be_clip: bool = False) -> NDArray[np.float32]:
    """Return the mean image, of shape (C, H, W), or perhaps a mean clip, (C, frames, H, W)."""
    mean = read_array(path, _MEAN)
    if mean.ndim in ((4, 5) if may_be_clip else (4,)) and len(mean) == 1:
        return mean.reshape(mean.shape[1:])
    if mean.ndim != 3:
        raise CupressoError(f"{path}: expected a mean of shape (1, C, H, W), got {mean.shape}.")
    return mean


def write_mean(path: StrPath, array: NDArray[Any]) -> None:
    """Save a mean image of shape (C, H, W), or a mean clip of shape (C, frames, H, W)."""
    blob = StoredBlob(array.astype(np.float32)[np.newaxis], legacy=array.ndim == 3)
    write_file(path, to_proto(blob).SerializeToString())


def _joined(runs: Sequence[memoryview]) -> memoryview:
    runs = [run for run in runs if run]
    return runs[0] if len(runs) == 1 else memoryview(b"".join(runs))


def _array(
    content: memoryview, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[np.float32]:
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise CupressoError(
            f"a blob of shape {shape} needs {math.prod(shape)} values, "
            f"but has {len(content) / dtype.itemsize:.12g}."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.frombuffer(content, dtype).astype(np.float32, copy=content.readonly)
    return values.reshape(shape)
