from collections.abc import Sequence

import numpy as np

from ...core.host import Blobs
from ...core.layer import exactly
from ...core.registry import register
from ...detection.boxes import Array
from ...detection.detection_output import DetectionOutput


@register("RefineDetectionOutput")
class RefineDetectionOutput(DetectionOutput):
    """RefineDet's DetectionOutput, whose last two bottoms are a first stage's scores and offsets.

    A DetectionOutput with five bottoms is read as this one. The first stage moves the priors, and
    makes background of those whose second score is below `objectness_score`.
    """

    bottom_count = exactly(5)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        super().reshape(bottoms, tops)
        if not (self._param.share_location and self._param.normalized_bbox):
            raise self.error("five bottoms need share_location and normalized_bbox.")
        boxes = bottoms[1].count // self._param.num_classes
        if (bottoms[3].count, bottoms[4].count) != (2 * boxes, 4 * boxes):
            raise self.error(
                f"the last two bottoms need 2 scores and 4 offsets for each of {boxes} boxes, "
                f"but have shapes {bottoms[3].shape} and {bottoms[4].shape}."
            )

    def _scores_and_priors(
        self, bottoms: Sequence[Array], image: int, scores: Array, priors: Array
    ) -> tuple[Array, Array]:
        objectness = bottoms[3].reshape(-1, len(scores), 2)[image, :, 1:]
        offsets = bottoms[4].reshape(-1, len(scores), 4)[image]
        background = np.arange(scores.shape[1]) == 0
        refined = priors.copy()
        refined[0] = self._decode(offsets, priors, 0)
        return np.where(objectness < self._param.objectness_score, background, scores), refined
