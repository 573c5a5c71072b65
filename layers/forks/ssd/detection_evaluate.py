from collections.abc import Sequence

import numpy as np

from ....errors import CupressoError
from ...core.host import Blobs, HostLayer
from ...core.layer import exactly
from ...core.registry import register
from ...detection.boxes import Array, overlaps
from ...detection.listed_images import ListedImages
from .ground_truth import GroundTruth, check_labels, check_shape

_BLOCK = "detection_evaluate_param"


@register("DetectionEvaluate")
class DetectionEvaluate(HostLayer):
    """Marks each row of DetectionOutput as right or wrong, given the true boxes.

    A solver's tests and `caffe test` report the top as the mean average precision (mAP).

    The top is (1, 1, rows, 5). Each class has a row of -1, the class, its number of true boxes,
    -1 and -1. Then each detection has a row of image, class, score, and whether it is a true and a
    false positive. It is neither if it finds a difficult box and `evaluate_difficult_gt` is false.
    With `name_size_file`, overlaps are measured in the pixels of the original images.
    """

    bottom_count = exactly(2)
    settings = (_BLOCK,)

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        self._param = param = self.spec.detection_evaluate_param
        if param.num_classes == 0:
            raise self.error(f"set num_classes in {_BLOCK}.", _BLOCK)
        if not param.overlap_threshold > 0:
            raise self.error("overlap_threshold must be above 0.", _BLOCK, "overlap_threshold")
        self.checked_shape((param.num_classes, 5))
        labels = np.arange(param.num_classes)
        self._classes = labels[labels != param.background_label_id]
        self._listed = None
        if param.name_size_file:
            try:
                self._listed = ListedImages(self, param.name_size_file, param.resize_param)
            except CupressoError as error:
                raise self.error(str(error), _BLOCK, "name_size_file") from error

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shape = bottoms[0].plain_shape
        if len(shape) != 4 or (*shape[:2], shape[3]) != (1, 1, 7):
            raise self.error(f"the first bottom must be (1, 1, detections, 7), not {shape}.")
        check_shape(self, bottoms[1].plain_shape)
        tops[0].reshape(1, 1, len(self._classes) + shape[2], 5)

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        param, truth = self._param, GroundTruth.from_blob(bottoms[1].data)
        check_labels(self, truth, param.num_classes, param.background_label_id)
        if param.evaluate_difficult_gt:
            truth = truth._replace(is_difficult=np.zeros_like(truth.is_difficult))
        found = bottoms[0].data[0, 0]
        places = self._listed.take(self._batch_size(found, truth)) if self._listed else []
        found = found[(found[:, 0] >= 0) & (found[:, 1] >= 0)]
        found = found[np.lexsort((-found[:, 2], found[:, 1], found[:, 0]))]

        counts = np.bincount(truth.labels[~truth.is_difficult].astype(int), None, param.num_classes)
        totals = np.full((len(self._classes), 5), -1)
        totals[:, 1], totals[:, 2] = self._classes, counts[self._classes]
        rows: list[Array] = [totals]
        for image in np.unique(found[:, 0]).astype(int):
            own, wanted = found[found[:, 0] == image], truth.where(truth.images == image)
            boxes: Sequence[Array] = own[:, 3:], wanted.boxes
            if self._listed:
                size = self._listed.images[places[image]]
                boxes = [self._listed.in_pixels(each, size) for each in boxes]
            table = overlaps(boxes[0], boxes[1], edge=int(bool(self._listed)))
            table[own[:, 1:2] != wanted.labels] = 0
            rows.append(np.hstack([own[:, :3], self._judge(table, wanted.is_difficult)]))
        tops[0].reshape(1, 1, sum(map(len, rows)), 5)
        tops[0].data[...] = np.concatenate(rows)

    def _batch_size(self, found: Array, truth: GroundTruth) -> int:
        """An image may have no row in either bottom, so the net's first blob is asked as well."""
        first = next(iter(self.context.blobs.values())).plain_shape
        return int(np.max([*first[:1], *found[:, 0] + 1, *truth.images + 1], initial=1))

    def _judge(self, table: Array, is_difficult: Array) -> Array:
        """Only the first detection of a true box is right. `table` has their overlaps."""
        verdicts = np.tile([0, 1], (len(table), 1))
        hits = np.flatnonzero(table.max(1, initial=0) >= self._param.overlap_threshold)
        if len(hits):
            nearest = table[hits].argmax(1)
            verdicts[hits[np.unique(nearest, return_index=True)[1]]] = 1, 0
            verdicts[hits[is_difficult[nearest]]] = 0, 0
        return verdicts
