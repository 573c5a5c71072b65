"""How an image's objects follow it through a crop. Boxes are rows of corners from 0 to 1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .....formats.databases.annotated_datum import CORNERS, Objects
from .....protos import caffe_pb2 as pb

Boxes = NDArray[Any]


def areas(boxes: Boxes) -> NDArray[Any]:
    sides = (boxes[..., 2:] - boxes[..., :2]).clip(0)
    return np.asarray(sides[..., 0] * sides[..., 1])


def shared_areas(first: Boxes, second: Boxes) -> NDArray[Any]:
    """Return the areas of the intersections. The two broadcast against each other."""
    starts = np.maximum(first[..., :2], second[..., :2])
    stops = np.minimum(first[..., 2:], second[..., 2:])
    return areas(np.concatenate([starts, stops], axis=-1))


def share_of(part: NDArray[Any], whole: NDArray[Any]) -> NDArray[Any]:
    """Return part / whole, and 0 where the part is empty."""
    return np.asarray(np.divide(part, whole, out=np.zeros_like(part), where=part > 0))


def with_boxes(objects: Objects, boxes: Boxes) -> Objects:
    moved = objects.copy()
    moved[:, CORNERS] = boxes
    return moved


def seen_through(objects: Objects, window: Boxes, param: pb.TransformationParameter) -> Objects:
    """Return the objects that `window` shows and emit_constraint keeps, relative to it."""
    window = window.astype(np.float32)
    if param.HasField("emit_constraint"):
        objects = objects[_are_emitted(objects[:, CORNERS], window, param.emit_constraint)]
    points = (objects[:, CORNERS].reshape(-1, 2, 2) - window[:2]) / (window[2:] - window[:2])
    boxes = points.reshape(-1, 4).clip(0, 1)
    return with_boxes(objects, boxes)[areas(boxes) > 0]


def mirrored(objects: Objects) -> Objects:
    left, top, right, bottom = objects[:, CORNERS].T
    return with_boxes(objects, np.column_stack([1 - right, top, 1 - left, bottom]))


def _are_emitted(boxes: Boxes, window: Boxes, constraint: pb.EmitConstraint) -> NDArray[np.bool_]:
    if constraint.emit_type == pb.EmitConstraint.MIN_OVERLAP:
        return share_of(shared_areas(boxes, window), areas(boxes)) > constraint.emit_overlap
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return np.asarray(((centres >= window[:2]) & (centres <= window[2:])).all(axis=1))
