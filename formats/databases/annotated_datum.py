"""AnnotatedDatum, the SSD fork's record of an image and its objects.

Errors name no place, which the caller has to add.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ...errors import CupressoError
from ...protos import caffe_pb2 as pb
from ..images import Channels, Pixels
from .datum import image_of

# The columns of a table of objects. Corners are left, top, right and bottom, from 0 to 1.
LABEL, INSTANCE, CORNERS, DIFFICULT = 0, 1, slice(2, 6), 6
COLUMNS = 7
Objects = NDArray[np.float32]


@dataclass(frozen=True)
class AnnotatedImage:
    pixels: Pixels
    objects: Objects
    has_type: bool  # Without one, the record was written for classification.
    label: int  # of the whole image


def decode_annotated(raw: bytes, channels: Channels) -> AnnotatedImage:
    try:
        record = pb.AnnotatedDatum.FromString(raw)
    except DecodeError:
        record = pb.AnnotatedDatum()
    if not record.HasField("datum"):
        raise CupressoError(
            "a record is not an AnnotatedDatum. Make the database with convert_annoset."
        )
    if record.datum.float_data:
        raise CupressoError("a record's pixels are floats, and AnnotatedData takes only bytes.")
    rows = []
    for group in record.annotation_group:
        if group.group_label < 0:
            raise CupressoError(f"an object has the label {group.group_label}, which is negative.")
        for annotation in group.annotation:
            box = annotation.bbox
            corners = box.xmin, box.ymin, box.xmax, box.ymax
            if fault := box_fault(corners, 1, 1):
                raise CupressoError(f"{fault} A record's corners are fractions of its size.")
            rows.append((group.group_label, annotation.instance_id, *corners, box.difficult))
    objects = np.array(rows, np.float32).reshape(-1, COLUMNS)
    pixels = image_of(record.datum, b"", channels)
    return AnnotatedImage(pixels, objects, record.HasField("type"), record.datum.label)


def encode_annotated(datum: pb.Datum, boxes: Sequence[pb.NormalizedBBox] | None) -> bytes:
    """Encode a record, with its boxes grouped by label. None gives one for classification."""
    record = pb.AnnotatedDatum(datum=datum)
    if boxes is not None:
        record.type = pb.AnnotatedDatum.BBOX
    groups: dict[int, pb.AnnotationGroup] = {}
    for box in boxes or ():
        if box.label not in groups:
            groups[box.label] = record.annotation_group.add(group_label=box.label)
        members = groups[box.label].annotation
        members.add(instance_id=len(members), bbox=box).bbox.ClearField("label")
    return record.SerializeToString()


def box_fault(corners: Sequence[float], width: float, height: float) -> str | None:
    """Return why a box cannot belong to an image of this size. It may be empty or overhang."""
    left, top, right, bottom = corners
    if not all(map(math.isfinite, corners)):
        fact = "has a corner that is not a finite number"
    elif left > right or top > bottom:
        fact = "ends before it starts"
    elif left > width or top > height or right < 0 or bottom < 0:
        fact = "is outside its image"
    else:
        return None
    return f"the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g}) {fact}."
