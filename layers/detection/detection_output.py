from collections.abc import Sequence
from math import inf, prod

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
        limits = np.tile(np.subtract(bottoms[-1].shape[:-3:-1], 1), 2)
        found = [np.empty((0, self._columns), np.float32)]
        for image in range(images):
            chosen = self._scores_and_priors(bottoms, image, scores[image], priors)
            rows = self._in_image(offsets[image], *chosen, limits)
            rows[:, 0] = image
            found.append(rows[best_first(rows[:, 2], -inf, param.keep_top_k)])
        return np.concatenate(found)

    def _scores_and_priors(
        self, bottoms: Sequence[Array], image: int, scores: Array, priors: Array
    ) -> tuple[Array, Array]:
        """Return those of one image. A subclass may refine them from further bottoms."""
        return scores, priors

    def _in_image(self, offsets: Array, scores: Array, priors: Array, limits: Array) -> Array:
        param, nms = self._param, self._param.nms_param
        least = param.confidence_threshold if param.HasField("confidence_threshold") else -inf
        most, edge = nms.top_k if nms.HasField("top_k") else -1, int(not param.normalized_bbox)
        found = [np.empty((0, self._columns), np.float32)]
        counts = np.bincount(np.flatnonzero(scores > least) % param.num_classes)
        for label in np.flatnonzero(counts).tolist():
            if label == param.background_label_id:
                continue
            chosen = best_first(scores[:, label], least, most)
            moves = offsets[chosen, 0 if param.share_location else label]
            boxes = self._decode(moves[:, :4], priors[:, chosen], edge)
            if param.clip:
                boxes = boxes.clip(0, limits if edge else 1)
            kept = non_max_suppression(boxes, nms.nms_threshold, edge, nms.eta, param.keep_top_k)
            rows = np.full((len(kept), self._columns), label, np.float32)
            rows[:, 2], rows[:, 3:7] = scores[chosen[kept], label], boxes[kept]
            if param.use_polygon:
                rows[:, 7:] = self._quadrilaterals(moves[kept, 4:], priors[:, chosen[kept]])
            found.append(rows)
        return np.concatenate(found)

    def _decode(self, offsets: Array, priors: Array, edge: int) -> Array:
        moves = offsets if self._param.variance_encoded_in_target else offsets * priors[1]
        return decode(priors[0], moves, self._param.code_type, edge)

    def _quadrilaterals(self, offsets: Array, priors: Array) -> Array:
        """The offsets move the corners of each prior, in units of its width and height."""
        units = priors[0, :, 2:] - priors[0, :, :2]
        if not self._param.variance_encoded_in_target:
            units = units * priors[1, :, :2]
        return np.asarray(priors[0][:, [0, 1, 2, 1, 2, 3, 0, 3]] + offsets * np.tile(units, 4))
