from collections.abc import Sequence
from math import inf

import numpy as np

from ...protos import caffe_pb2 as pb
from ...protos.fields import given_fields
from ..core.host import Blobs, HostLayer
from ..core.layer import Count
from ..core.registry import register
from .boxes import Array, best_first, from_centres, non_max_suppression

_BLOCK = "detection_output_param"


@register("DetectionOutput")
class DetectionOutput(HostLayer):
    """The SSD fork's detections, from offsets, class scores and the top of PriorBox.

    The top is (1, 1, detections, 7), in rows of image, class, score, left, top, right and bottom.
    They come by image and, as in OpenCV, best first. With no detection at all, each image has
    one row of -1 after its number; `caffe.dnn` instead pads with zeros, as OpenCV does. Nothing is
    saved or shown, and no gradient passes.
    """

    bottom_count = Count(3, 4)
    settings = (_BLOCK,)

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        self._param = param = self.spec.detection_output_param
        if param.num_classes == 0:
            raise self.error(f"set num_classes in {_BLOCK}.", _BLOCK)
        for name in {"nms_threshold", "top_k"}.intersection(given_fields(param)):
            setattr(param.nms_param, name, getattr(param, name))
        if param.save_output_param.output_directory or param.visualize or param.save_file:
            self.warn("detections are neither saved nor shown. Read them from the top.", _BLOCK)
        if param.clip and not param.normalized_bbox and len(bottoms) < 4:
            raise self.error("to clip boxes in pixels, give the image as a fourth bottom.", _BLOCK)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        (offsets, scores, priors), param = bottoms[:3], self._param
        rows = (1, 2) if param.variance_encoded_in_target else (2,)
        has_shape = len(priors.shape) >= 3 and priors.shape[1] in rows and priors.shape[2] % 4 == 0
        if not (has_shape and priors.count and offsets.shape):
            raise self.error(f"the third bottom must be (1, 2, 4 * boxes), not {priors.shape}.")
        count = offsets.shape[0] * (priors.shape[2] // 4)
        sets = 1 if param.share_location else param.num_classes
        if (offsets.count, scores.count) != (4 * count * sets, count * param.num_classes):
            raise self.error(
                f"{priors.shape[2] // 4} prior boxes and {param.num_classes} classes do not fit "
                f"offsets of shape {offsets.shape} and scores of shape {scores.shape}."
            )
        tops[0].reshape(1, 1, 1, 7)

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        rows = self.detect([bottom.data for bottom in bottoms])
        if not len(rows):
            rows = np.full((bottoms[0].shape[0], 7), -1)
            rows[:, 0] = range(len(rows))
        tops[0].reshape(1, 1, *rows.shape)
        tops[0].data[...] = rows

    def detect(self, bottoms: Sequence[Array]) -> Array:
        """(detections, 7)"""
        param, images = self._param, len(bottoms[0])
        priors = bottoms[2][0].reshape(bottoms[2].shape[1], -1, 4)
        offsets = bottoms[0].reshape(images, priors.shape[1], -1, 4)
        scores = bottoms[1].reshape(images, priors.shape[1], param.num_classes)
        limits = np.tile(np.subtract(bottoms[-1].shape[:-3:-1], 1), 2)
        found = [np.empty((0, 7), np.float32)]
        for image in range(images):
            rows = self._in_image(offsets[image], scores[image], priors, limits)
            rows[:, 0] = image
            found.append(rows[best_first(rows[:, 2], -inf, param.keep_top_k)])
        return np.concatenate(found)

    def _in_image(self, offsets: Array, scores: Array, priors: Array, limits: Array) -> Array:
        param, nms = self._param, self._param.nms_param
        least = param.confidence_threshold if param.HasField("confidence_threshold") else -inf
        most, edge = nms.top_k if nms.HasField("top_k") else -1, int(not param.normalized_bbox)
        found = [np.empty((0, 7), np.float32)]
        for label in np.unique(np.flatnonzero(scores > least) % param.num_classes).tolist():
            if label == param.background_label_id:
                continue
            chosen = best_first(scores[:, label], least, most)
            boxes = self._decode(
                offsets[chosen, 0 if param.share_location else label], priors[:, chosen], edge
            )
            if param.clip:
                boxes = boxes.clip(0, limits if edge else 1)
            kept = non_max_suppression(boxes, nms.nms_threshold, edge, nms.eta, param.keep_top_k)
            rows = np.full((len(kept), 7), label, np.float32)
            rows[:, 2], rows[:, 3:] = scores[chosen[kept], label], boxes[kept]
            found.append(rows)
        return np.concatenate(found)

    def _decode(self, offsets: Array, priors: Array, edge: int) -> Array:
        boxes, code = priors[0], self._param.code_type
        moves = offsets if self._param.variance_encoded_in_target else offsets * priors[1]
        if code == pb.PriorBoxParameter.CENTER_SIZE:
            return from_centres(boxes, moves, edge)
        if code == pb.PriorBoxParameter.CORNER_SIZE:
            moves = moves * np.tile(boxes[:, 2:] - boxes[:, :2] + edge, 2)
        return np.asarray(boxes + moves)
