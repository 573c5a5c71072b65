"""Reads and writes batches of Datum records of one shape, as NumPy arrays.

Such a record is a head of a few bytes, the values, and a tail. The protobuf library gets only the
head and the tail, since it copies bytes several times and takes unpacked floats one by one.
"""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ...protos import caffe_pb2 as pb
from ...protos import partial_messages_pb2 as partial_pb
from ..models import wire

Image = NDArray[Any]  # (C, H, W), uint8 or float32
Images = Sequence[Image] | NDArray[Any]

# Any run of the fields channels, height, width, label and encoded, each a tag and a varint.
_SCALARS = re.compile(rb"(?:[\x08\x10\x18\x28\x38][\x80-\xff]{0,9}[\x00-\x7f]){0,8}")
_DATA, _PACKED_FLOATS, _FLOAT = 0x22, 0x32, 0x35  # the tags of the values
_TAGGED_FLOAT = np.dtype([("tag", "u1"), ("value", "<f4")])
_ITEMS: dict[int, np.dtype[Any]] = {
    _DATA: np.dtype("u1"),
    _PACKED_FLOATS: np.dtype("<f4"),
    _FLOAT: _TAGGED_FLOAT,
}
_MAX_FRAME_BYTES = 64  # of a head and its tail, which a cache holds
# Beyond this size, an array for each record costs less than copying all records into one.
_MAX_JOINED_BYTES = 32 << 10


def decode_uniform(raws: Sequence[bytes]) -> tuple[Images, NDArray[np.float32]] | None:
    """Return images, which may be read-only, and labels.

    Return None unless all records store one shape in one way, with at most a label beside it.
    """
    first = raws[0]
    scalars = _SCALARS.match(first)
    assert scalars
    end = scalars.end()
    if end == len(first) or first[end] not in _ITEMS or not (datum := _parsed(first[:end])):
        return None
    shape = datum.channels, datum.height, datum.width
    if min(shape) <= 0:
        return None
    framing = _framing(shape, first[end])
    start, size = end + len(framing.prefix), framing.size
    stop = start + size
    if stop > len(first) or max(map(len, raws)) > size + _MAX_FRAME_BYTES:
        return None
    if datum.HasField("label"):  # Labels differ in length, so count from the records' ends.
        start, stop = start - len(first), stop - len(first) or sys.maxsize
    labels = [_label_in(framing, raw[:start], raw[stop:]) for raw in raws]
    values = [memoryview(raw)[start:stop] for raw in raws]
    if None in labels or sum(map(len, values)) != len(raws) * size:
        return None
    images: Images | None
    if size <= _MAX_JOINED_BYTES:
        images = framing.images_in(bytearray().join(values))
    else:
        arrays = [array[0] for array in map(framing.images_in, values) if array is not None]
        images = arrays if len(arrays) == len(raws) else None
    return None if images is None else (images, np.array(labels, np.float32))


def encode_uniform(images: NDArray[Any], labels: Sequence[int | None]) -> list[bytes]:
    """Return the records that protobuf would write for (N, C, H, W) images.

    uint8 pixels are stored as bytes, and any other type as floats.
    """
    framing = _framing(images.shape[1:], _DATA if images.dtype == np.uint8 else _FLOAT)
    if framing.tag == _DATA:
        items = np.ascontiguousarray(images)
    else:
        items = np.empty(images.shape, _TAGGED_FLOAT)
        items["tag"], items["value"] = _FLOAT, images
    content, size = items.reshape(-1).view(np.uint8).data, framing.size
    frames = {label: framing.around(label) for label in set(labels)}
    return [
        b"".join((head, content[number * size : (number + 1) * size], tail))
        for number, (head, tail) in enumerate(map(frames.__getitem__, labels))
    ]


@dataclass(frozen=True, eq=False)
class _Framing:
    """One way to store the values of one shape."""

    shape: tuple[int, ...]
    tag: int
    size: int  # of the values, in bytes
    prefix: bytes  # the end of the head: the field's tag and length, unless each value has a tag

    def images_in(self, content: bytearray | memoryview) -> NDArray[Any] | None:
        """Return an (N, C, H, W) view, or None if other fields lie among unpacked floats."""
        items = np.frombuffer(content, _ITEMS[self.tag]).reshape(-1, *self.shape)
        if self.tag != _FLOAT:
            return items
        # NumPy copies a strided array faster than it compares one.
        return items["value"] if (items["tag"].copy() == _FLOAT).all() else None

    def around(self, label: int | None) -> tuple[bytes, bytes]:
        """Return the head and the tail, with the fields in the order of their numbers."""
        channels, height, width = self.shape
        head = pb.Datum(channels=channels, height=height, width=width).SerializeToString()
        labelled = pb.Datum(label=label).SerializeToString()
        return (head + self.prefix, labelled) if self.tag == _DATA else (head + labelled, b"")


@lru_cache(256)
def _framing(shape: tuple[int, ...], tag: int) -> _Framing:
    size = math.prod(shape) * _ITEMS[tag].itemsize
    prefix = b"" if tag == _FLOAT else b"".join(wire.field(tag >> 3, wire.Encoded(size, ())).pieces)
    return _Framing(shape, tag, size, prefix)


@lru_cache(1 << 15)
def _label_in(framing: _Framing, head: bytes, tail: bytes) -> int | None:
    """Return a record's label, or None if it has several or does not fit the framing."""
    before = head.removesuffix(framing.prefix)
    is_framed = head.endswith(framing.prefix) and all(map(_SCALARS.fullmatch, (before, tail)))
    if not is_framed or not (datum := _parsed(before + tail)) or datum.encoded:
        return None
    if (datum.channels, datum.height, datum.width) != framing.shape:
        return None
    return datum.label if len(partial_pb.DatumLabels.FromString(before + tail).label) < 2 else None


def _parsed(scalars: bytes) -> pb.Datum | None:
    try:
        return pb.Datum.FromString(scalars)
    except DecodeError:
        return None
