"""Boxes as rows of (left, top, right, bottom): what the detection layers share.

`edge` is 1 where corners are whole pixels, so that both count toward a width, and otherwise 0.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...protos import caffe_pb2 as pb

Array = NDArray[Any]
# This many boxes are compared with each other at once.
_BLOCK = 128


def from_centres(priors: Array, deltas: Array, edge: int) -> Array:
    """Decode boxes. `deltas` shift the centres in units of the size, and scale it by exp."""
    sizes = priors[..., 2:] - priors[..., :2] + edge
    centres = priors[..., :2] + sizes * (0.5 + deltas[..., :2])
    with np.errstate(over="ignore", invalid="ignore"):
        halves = sizes * np.exp(deltas[..., 2:]) / 2
        return np.concatenate([centres - halves, centres + halves], -1)


def decode(priors: Array, deltas: Array, code_type: int, edge: int = 0) -> Array:
    """Return the boxes that `deltas` make of `priors`. The moves include any variances."""
    if code_type == pb.PriorBoxParameter.CENTER_SIZE:
        return from_centres(priors, deltas, edge)
    if code_type == pb.PriorBoxParameter.CORNER_SIZE:
        deltas = deltas * np.tile(priors[:, 2:] - priors[:, :2] + edge, 2)
    return np.asarray(priors + deltas)


def encode(priors: Array, boxes: Array, code_type: int) -> Array:
    """Return the moves that `decode` turns into `boxes`."""
    sizes = priors[:, 2:] - priors[:, :2]
    if code_type == pb.PriorBoxParameter.CENTER_SIZE:
        shifts = (boxes[:, :2] + boxes[:, 2:] - priors[:, :2] - priors[:, 2:]) / 2
        return np.hstack([shifts / sizes, np.log((boxes[:, 2:] - boxes[:, :2]) / sizes)])
    if code_type == pb.PriorBoxParameter.CORNER_SIZE:
        return np.asarray((boxes - priors) / np.tile(sizes, 2))
    return np.asarray(boxes - priors)


def best_first(scores: Array, threshold: float, most: int) -> NDArray[np.intp]:
    """Return indices of the `most` best scores above `threshold`, stably. `most` < 0 is all."""
    above = np.flatnonzero(scores > threshold)
    if 0 < 2 * most < len(above):  # Sort only those that have a chance.
        candidates = scores[above]
        above = above[candidates >= np.partition(candidates, -most)[-most]]
    return above[np.argsort(-scores[above], kind="stable")[: most if most >= 0 else None]]


def non_max_suppression(
    boxes: Array,
    overlap: float,
    edge: int = 0,
    eta: float = 1,
    most: int = -1,
    labels: Array | None = None,
) -> list[int]:
    """Return the indices of the boxes to keep. Each kept box multiplies `overlap` by `eta`.

    Boxes with different `labels` do not overlap.
    """

    def between(first: Array | list[int], second: Array) -> Array:
        table = overlaps(boxes[first], boxes[second], edge)
        if labels is not None:
            table *= labels[first, None] == labels[second]
        return table

    kept: list[int] = []
    for start in range(0, len(boxes), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        worst = between(kept, block).max(0) if kept else np.zeros(len(block), boxes.dtype)
        block, worst = block[worst <= overlap], worst[worst <= overlap]
        among = between(block, block)
        for place, number in enumerate(block.tolist()):
            if len(kept) == most:
                return kept
            if worst[place] <= overlap:
                kept.append(number)
                np.maximum(worst, among[place], out=worst)
                overlap *= eta if eta < 1 and overlap > 0.5 else 1
        if len(kept) == most:
            break
    return kept


def overlaps(first: Array, second: Array, edge: int = 0) -> Array:
    """Return the intersection over union (IoU) of each pair."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None]
    with np.errstate(all="ignore"):
        shared = _area(
            np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]),
            np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]),
            edge,
        )
        union = (
            _area(a[2] - a[0], a[3] - a[1], edge) + _area(b[2] - b[0], b[3] - b[1], edge) - shared
        )
        return np.asarray(np.fmax(shared / union, 0))


def _area(width: Array, height: Array, edge: int) -> Array:
    if not edge:
        return np.asarray(np.maximum(width, 0) * np.maximum(height, 0))
    return np.where((width >= 0) & (height >= 0), (width + 1) * (height + 1), 0)
