"""MobileNet-YOLO's layers that turn the maps of YOLOv2 and YOLOv3 into detections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.host import Blobs, HostLayer
from ...core.layer import at_least
from ...core.registry import register
from ...detection.boxes import Array, best_first, non_max_suppression
from ...detection.detection_output import write_detections


class _YoloOutput(HostLayer):
    """Each cell of each bottom has, for each of its anchors, a box, an objectness and classes."""

    bottom_count = at_least(1)
    box_values = 4
    anchors: Sequence[Array]  # For each bottom, (num_box, 2): widths and heights in cells.

    @property
    def param(self) -> Any:
        return getattr(self.spec, self.settings[0])

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        param = self.param
        if 0 in (param.num_box, param.num_classes):
            raise self.error("num_box and num_classes must be above 0.", *self.settings)
        channels = param.num_box * (self.box_values + 1 + param.num_classes)
        for shape in (bottom.shape for bottom in bottoms):
            if len(shape) != 4 or shape[:2] != (bottoms[0].shape[0], channels):
                raise self.error(
                    f"{param.num_box} boxes and {param.num_classes} classes need maps of "
                    f"(N, {channels}, H, W), not {shape}."
                )
        tops[0].reshape(1, 1, 1, 7)

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        maps, found = [bottom.data for bottom in bottoms], [np.empty((0, 7), np.float32)]
        for image in range(len(maps[0])):
            pairs = zip(maps, self.anchors, strict=True)
            rows = np.concatenate([self._candidates(x[image], anchors) for x, anchors in pairs])
            rows = rows[best_first(rows[:, 2], self.param.confidence_threshold, -1)]
            rows[:, 0] = image
            found.append(rows[non_max_suppression(rows[:, 3:], self.param.nms_threshold)])
        write_detections(tops[0], np.concatenate(found), len(maps[0]))

    def _best_probability(self, logits: Array) -> Array:
        """Returns the probability of the likeliest class. Classes lie along the last axis."""
        raise NotImplementedError

    def _candidates(self, x: Array, anchors: Array) -> Array:
        """Returns a row for each box of one image's map, with its likeliest class."""
        _, height, width = x.shape
        values = x.reshape(len(anchors), len(x) // len(anchors), height, width).transpose(
            2, 3, 0, 1
        )
        box, objectness, logits = np.split(values, [self.box_values, self.box_values + 1], -1)
        scores = _sigmoid(objectness[..., 0]) * self._best_probability(logits)
        if self.box_values == 8:
            box, scores = box[..., ::2], scores * (1 - _sigmoid(box[..., 1::2]).mean(-1))
        cells = np.indices((height, width))[::-1].transpose(1, 2, 0)[:, :, None]
        centres = cells + _sigmoid(box[..., :2])
        rows = np.zeros((*scores.shape, 7), np.float32)
        rows[..., 1], rows[..., 2] = logits.argmax(-1) + 1, scores
        with np.errstate(over="ignore"):
            halves = np.exp(box[..., 2:]) * anchors / 2
            corners = np.concatenate([centres - halves, centres + halves], -1)
            rows[..., 3:] = corners / [width, height, width, height]
        return rows.reshape(-1, 7)


@register("YoloDetectionOutput")
class YoloDetectionOutput(_YoloOutput):
    """YOLOv2's detections, in the rows of DetectionOutput. Classes count from 1.

    `biases` holds the width and the height of each anchor, in cells. A score is the objectness
    times the softmax of the classes. Boxes suppress each other whatever their classes. Each image
    is handled on its own, where the fork mixes those of a batch. No gradient passes.
    """

    settings = ("yolo_detection_output_param",)

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        param = self.param
        if param.coords != 4 or len(param.biases) < 2 * param.num_box:
            message = f"it needs coords: 4, and two biases for each of {param.num_box} boxes."
            raise self.error(message, *self.settings)
        self.anchors = [np.reshape(param.biases[: 2 * param.num_box], (-1, 2))] * len(bottoms)

    def _best_probability(self, logits: Array) -> Array:
        return np.asarray(1 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1))


@register("Yolov3DetectionOutput")
class Yolov3DetectionOutput(_YoloOutput):
    """YOLOv3's detections, as those of YoloDetectionOutput but with a sigmoid for each class.

    `biases` are in pixels. For each bottom, `mask` chooses `num_box` anchors and `anchors_scale`
    gives the pixels of a cell. With `gaussian_box`, an uncertainty follows each coordinate.
    """

    settings = ("yolov3_detection_output_param",)

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        param, count = self.param, len(bottoms)
        scales, masks = param.anchors_scale[:count], list(param.mask)
        if not (
            len(scales) == param.mask_group_num == count
            and all(scales)
            and len(masks) == count * param.num_box
            and all(mask < len(param.biases) // 2 for mask in masks)
        ):
            raise self.error(
                f"for {count} bottoms it needs mask_group_num: {count}, an anchors_scale and "
                f"{param.num_box} masks for each, and two biases for each mask.",
                *self.settings,
            )
        sizes = [param.biases[2 * mask : 2 * mask + 2] for mask in masks]
        groups = np.reshape(sizes, (count, param.num_box, 2))
        self.anchors = [group / scale for group, scale in zip(groups, scales, strict=True)]
        self.box_values = 8 if param.gaussian_box else 4

    def _best_probability(self, logits: Array) -> Array:
        return _sigmoid(logits.max(-1))


def _sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))
