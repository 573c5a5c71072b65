from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf, prod
from typing import NamedTuple

import numpy as np

from ...backends.ir.expr import Shape
from ...errors import CupressoError
from ...protos import caffe_pb2 as pb
from ...protos.fields import given_fields
from ..core.host import Blobs, HostLayer
from ..core.layer import Count, Layer
from ..core.python_blob import LiveBlob
from ..core.registry import register
from .boxes import Array, best_first, decode, non_max_suppression
from .result_files import ResultFiles

_BLOCK = "detection_output_param"
# Up to this many rows, all classes are suppressed in one pass, though that compares more pairs.
_MOST_TOGETHER = 1000


class _Candidates(NamedTuple):
    """Boxes that may become detections. `places` are the indices of their priors."""

    labels: Array
    places: Array
    scores: Array

    def at(self, chosen: Array) -> _Candidates:
        return _Candidates(self.labels[chosen], self.places[chosen], self.scores[chosen])

    def best(self, most: int) -> _Candidates:
        return self.at(best_first(self.scores, -inf, most))

    def first_of_each_class(self, most: int) -> _Candidates:
        """`most` < 0 is all."""
        if not 0 <= most < len(self.labels):
            return self
        order = self.labels.argsort(kind="stable")
        labels = self.labels[order]
        ranks = np.arange(len(labels)) - labels.searchsorted(labels)
        return self.at(np.sort(order[ranks < most]))


def count_priors(
    layer: Layer,
    shapes: Sequence[Shape],
    param: pb.DetectionOutputParameter | pb.MultiBoxLossParameter,
    needs_variances: bool,
    offsets_each: int = 4,
) -> int:
    """Check that the first three bottoms fit as offsets, scores and priors, and count those."""
    offsets, scores, priors = shapes[:3]
    rows = (2,) if needs_variances else (1, 2)
    has_shape = len(priors) >= 3 and priors[1] in rows and priors[2] % 4 == 0
    if not (has_shape and 0 not in priors and prod(priors[3:]) == 1 and offsets):
        raise layer.error(f"the third bottom must be (1, 2, 4 * boxes), not {priors}.")
    count, sets = priors[2] // 4, 1 if param.share_location else param.num_classes
    boxes = offsets[0] * count
    if (prod(offsets), prod(scores)) != (offsets_each * boxes * sets, boxes * param.num_classes):
        raise layer.error(
            f"{count} prior boxes and {param.num_classes} classes do not fit "
            f"offsets of shape {offsets} and scores of shape {scores}."
        )
    return count


def write_detections(top: LiveBlob, rows: Array, images: int) -> None:
    """With no detection at all, each image gets one row of -1 after its number."""
    if not len(rows):
        rows = np.full((images, rows.shape[1]), -1)
        rows[:, 0] = range(images)
    top.reshape(1, 1, *rows.shape)
    top.data[...] = rows


@register("DetectionOutput")
class DetectionOutput(HostLayer):
    """The SSD fork's detections, from offsets, class scores and the top of PriorBox.

    The top is (1, 1, detections, 7), in rows of image, class, score, left, top, right and bottom.
    They come by image and, as in OpenCV, best first. With no detection at all, each image has
    one row of -1 after its number; `caffe.dnn` instead pads with zeros, as OpenCV does. No gradient
    passes, and `visualize` shows nothing.

    `save_output_param` writes the detections in the `VOC`, `COCO` or `ILSVRC` format after every
    `num_test_image` images. `name_size_file` gives their names and sizes in order.

    With `use_polygon`, from TextBoxes++, a box has 12 offsets, and a row ends with the x and y of
    the four corners of a quadrilateral, clockwise from the top left.
    """

    bottom_count = Count(3, 4)
    settings = (_BLOCK,)

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        self._param = param = self.spec.detection_output_param
        if param.num_classes == 0:
            raise self.error(f"set num_classes in {_BLOCK}.", _BLOCK)
        for name in {"nms_threshold", "top_k"}.intersection(given_fields(param)):
            setattr(param.nms_param, name, getattr(param, name))
        self._top_k = param.nms_param.top_k if param.nms_param.HasField("top_k") else -1
        if param.visualize or param.save_file:
            self.warn("detections are not shown. Read them from the top.", _BLOCK)
        if param.use_polygon and param.code_type != pb.PriorBoxParameter.CENTER_SIZE:
            raise self.error("use_polygon needs code_type: CENTER_SIZE.", _BLOCK)
        self._offsets_each = 12 if param.use_polygon else 4
        self._columns = 3 + self._offsets_each
        self._results = None
        if param.save_output_param.output_directory:
            try:
                self._results = ResultFiles(self)
            except CupressoError as error:
                # Published deploy nets name their authors' files here, and must still load.
                self.warn(f"detections are not saved. {error}", _BLOCK, "save_output_param")
        if param.clip and not param.normalized_bbox and len(bottoms) < 4:
            raise self.error("to clip boxes in pixels, give the image as a fourth bottom.", _BLOCK)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shapes = [bottom.plain_shape for bottom in bottoms]
        needs_variances = not self._param.variance_encoded_in_target
        count_priors(self, shapes, self._param, needs_variances, self._offsets_each)
        tops[0].reshape(1, 1, 1, self._columns)

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        rows = self.detect([bottom.data for bottom in bottoms])
        if self._results:
            self._results.add(rows, bottoms[0].shape[0])
        write_detections(tops[0], rows, bottoms[0].shape[0])

    def detect(self, bottoms: Sequence[Array]) -> Array:
        """Return a row for each detection."""
        param, images = self._param, len(bottoms[0])
        priors = bottoms[2][0].reshape(bottoms[2].shape[1], -1, 4)
        offsets = bottoms[0].reshape(images, priors.shape[1], -1, self._offsets_each)
        scores = bottoms[1].reshape(images, priors.shape[1], param.num_classes)
        limits = np.array(bottoms[-1].shape[:-3:-1] * 2) - 1
        found = [np.empty((0, self._columns), np.float32)]
        for image in range(images):
            chosen = self._scores_and_priors(bottoms, image, scores[image], priors)
            rows = self._in_image(offsets[image], *chosen, limits)
            rows[:, 0] = image
            found.append(rows)
        return np.concatenate(found)

    def _scores_and_priors(
        self, bottoms: Sequence[Array], image: int, scores: Array, priors: Array
    ) -> tuple[Array, Array]:
        """Return those of one image. A subclass may refine them from further bottoms."""
        return scores, priors

    def _in_image(self, offsets: Array, scores: Array, priors: Array, limits: Array) -> Array:
        """Return the image's rows, best first. Equal scores go by class, and then by prior."""
        param = self._param
        least = param.confidence_threshold if param.HasField("confidence_threshold") else -inf
        is_candidate = scores > least
        if param.background_label_id in range(param.num_classes):
            is_candidate[:, param.background_label_id] = False
        labels, places = np.divmod(np.flatnonzero(is_candidate.T), len(scores))
        candidates = _Candidates(labels, places, scores[places, labels])
        rows_of = partial(self._surviving, offsets, priors, limits)
        if 0 < param.keep_top_k <= _MOST_TOGETHER and param.nms_param.eta >= 1:
            # Only better boxes suppress a box. So the best of all classes usually fill the rows.
            count = 2 * param.keep_top_k
            while len(rows := rows_of(candidates.best(count))) < param.keep_top_k:
                if count >= len(labels):
                    break
                count *= 8
            return rows
        classes = np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels)) + 1)
        rows = np.concatenate([rows_of(candidates.at(each).best(self._top_k)) for each in classes])
        return rows[best_first(rows[:, 2], -inf, param.keep_top_k)]

    def _surviving(self, offsets: Array, priors: Array, limits: Array, best: _Candidates) -> Array:
        """Return the rows of those that non-maximum suppression keeps."""
        param, nms = self._param, self._param.nms_param
        best = best.first_of_each_class(self._top_k)
        edge, priors = int(not param.normalized_bbox), priors[:, best.places]
        moves = offsets[best.places, 0 if param.share_location else best.labels]
        boxes = self._decode(moves[:, :4], priors, edge)
        if param.clip:
            boxes = boxes.clip(0, limits if edge else 1)
        settings = nms.nms_threshold, edge, nms.eta, param.keep_top_k
        kept = np.array(non_max_suppression(boxes, *settings, best.labels), np.intp)
        rows = np.zeros((len(kept), self._columns), np.float32)
        rows[:, 1], rows[:, 2], rows[:, 3:7] = best.labels[kept], best.scores[kept], boxes[kept]
        if param.use_polygon:
            rows[:, 7:] = self._quadrilaterals(moves[kept, 4:], priors[:, kept])
        return rows

    def _decode(self, offsets: Array, priors: Array, edge: int) -> Array:
        moves = offsets if self._param.variance_encoded_in_target else offsets * priors[1]
        return decode(priors[0], moves, self._param.code_type, edge)

    def _quadrilaterals(self, offsets: Array, priors: Array) -> Array:
        """The offsets move the corners of each prior, in units of its width and height."""
        units = priors[0, :, 2:] - priors[0, :, :2]
        if not self._param.variance_encoded_in_target:
            units = units * priors[1, :, :2]
        return np.asarray(priors[0][:, [0, 1, 2, 1, 2, 3, 0, 3]] + offsets * np.tile(units, 4))
