"""Encodes and decodes Datum records. Callers add the file and key to its errors."""

import math
from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ...errors import CupressoError
from ...protos import caffe_pb2 as pb
from ...protos import partial_messages_pb2 as partial_pb
from ..decoders import decode_all
from ..images import Channels, decode_image
from .datum_framing import Image, Images, decode_uniform, encode_uniform


class BadRecord(CupressoError):
    """A record that cannot be decoded. `number` is its index in the batch."""

    def __init__(self, fact: str, number: int) -> None:
        super().__init__(fact)
        self.number = number


def decode_datum(raw: bytes) -> tuple[Image, int]:
    """Return the image, which may be read-only, and its label."""
    (datum,) = _parse([raw])
    return image_of(datum, raw, Channels.STORED), datum.label


def count_labels(raw: bytes) -> int:
    """Count a record's labels. caffe_ocr stores several, and none means the one label 0."""
    try:
        return max(len(partial_pb.DatumLabels.FromString(raw).label), 1)
    except DecodeError:
        return 1  # Decoding the record will say what is wrong with it.


def encode_labels(labels: Sequence[int]) -> bytes:
    """Return the bytes that give a record several labels, if appended to one that has none."""
    return partial_pb.DatumLabels(label=labels).SerializeToString()


def decode_batch(
    raws: Sequence[bytes], channels: Channels = Channels.STORED, label_count: int = 1
) -> tuple[Images, NDArray[np.float32]]:
    """Return images, as a list or as one (N, C, H, W) array, and labels.

    `channels` applies to encoded images only. The first invalid record raises BadRecord. Each
    record must hold `label_count` labels, and several come as an (N, label_count) array.
    """
    try:
        return _decode_batch(raws, channels, label_count)
    except CupressoError:
        for number, raw in enumerate(raws):
            try:
                _decode_batch([raw], channels, label_count)
            except CupressoError as error:
                raise BadRecord(str(error), number) from error
        raise


def _decode_batch(
    raws: Sequence[bytes], channels: Channels, label_count: int
) -> tuple[Images, NDArray[np.float32]]:
    if label_count == 1 and (batch := decode_uniform(raws)) is not None:
        return batch
    datums = _parse(raws)
    labels = np.array([_labels(raw, label_count) for raw in raws], np.float32)
    each = decode_all if datums[0].encoded else map
    images = list(each(lambda n: image_of(datums[n], raws[n], channels), range(len(raws))))
    return images, labels


def _labels(raw: bytes, count: int) -> int | list[int]:
    try:
        labels = list(partial_pb.DatumLabels.FromString(raw).label) or [0]
    except DecodeError as error:
        raise _not_a_datum() from error
    if len(labels) != count:
        raise CupressoError(
            f"a record has {len(labels)} label(s), but the first has {count}. "
            "Pad short sequences with the blank label, so that all have one length."
        )
    return labels[0] if count == 1 else labels


def encode_datum(image: Image, label: int | None) -> bytes:
    """uint8 pixels are stored as bytes, and any other type as floats."""
    return encode_uniform(image[np.newaxis], [None if label is None else int(label)])[0]


def _parse(raws: Sequence[bytes]) -> list[pb.Datum]:
    try:
        return list(map(pb.Datum.FromString, raws))
    except DecodeError as error:
        raise _not_a_datum() from error


def image_of(datum: pb.Datum, raw: bytes, channels: Channels) -> Image:
    """`raw` is the serialised Datum, from which floats are read faster than from `datum`."""
    if datum.encoded:
        return decode_image(datum.data, channels)
    shape = (datum.channels, datum.height, datum.width)
    values = np.frombuffer(datum.data, np.uint8) if datum.data else _floats(raw)
    if not values.size and not any(shape):
        raise _not_a_datum()
    if min(shape) <= 0 or values.size != math.prod(shape):
        raise CupressoError(
            f"a record has {values.size} values, which do not fill its "
            f"channels, height and width of {shape}."
        )
    return values.reshape(shape)


def _floats(raw: bytes) -> NDArray[np.float32]:
    floats = partial_pb.DatumFloats.FromString(raw)
    floats.DiscardUnknownFields()
    packed = floats.SerializeToString()
    return np.frombuffer(packed[len(packed) - 4 * len(floats.float_data) :], "<f4")


def _not_a_datum() -> CupressoError:
    return CupressoError("a record is not a Datum. Was the database made for Caffe?")
