from math import inf

import numpy as np

from ..core.host import Blobs, HostLayer
from ..core.layer import Count, exactly
from ..core.registry import register
from .boxes import Array, best_first, from_centres, non_max_suppression

_BLOCK = "proposal_param"


@register("Proposal")
class Proposal(HostLayer):
    """Faster R-CNN's regions in one image, from scores, offsets and (height, width, scale).

    For A anchors, each `ratio` with each `scale`, the scores are (1, 2A, H, W) with the objects'
    half last, and the offsets (1, 4A, H, W). The top is (regions, 5), in rows of 0 and the corners,
    and a second top gets their scores. `caffe.dnn` pads both with zeros, as OpenCV does. Small
    regions are dropped only if `min_size` is given. No gradient passes.
    """

    bottom_count = exactly(3)
    top_count = Count(1, 2)
    settings = (_BLOCK,)

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        self._param = param = self.spec.proposal_param
        ratios, scales = np.array(param.ratio or [0.5, 1, 2]), np.array(param.scale or [8, 16, 32])
        if not all(0 < value < inf for value in (*ratios, *scales, param.post_nms_topn)):
            raise self.error("ratio, scale and post_nms_topn must be above 0.", _BLOCK)
        widths = np.floor(param.base_size / np.sqrt(ratios) + 0.5)
        sizes = np.stack([widths, np.floor(widths * ratios + 0.5)], 1)[:, None] * scales[:, None]
        centre, halves = (param.base_size - 1) / 2, (sizes.reshape(-1, 2) - 1) / 2
        self.anchors = np.hstack([centre - halves, centre + halves]).astype(np.float32)

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        (scores, offsets, facts), count = bottoms, len(self.anchors)
        expected = [(1, n * count, *scores.shape[2:]) for n in (2, 4)]
        if len(scores.shape) != 4 or [scores.shape, offsets.shape] != expected or facts.count < 2:
            raise self.error(
                f"for {count} anchors it takes (1, {2 * count}, H, W), (1, {4 * count}, H, W) and "
                f"(1, 3), not {[bottom.shape for bottom in bottoms]}."
            )
        for top, width in zip(tops, (5, 1), strict=False):
            top.reshape(self._param.post_nms_topn, width)

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        for top, rows in zip(
            tops, self._propose(*(bottom.data for bottom in bottoms)), strict=False
        ):
            top.reshape(*rows.shape)
            top.data[...] = rows

    def _propose(self, scores: Array, offsets: Array, facts: Array) -> tuple[Array, Array]:
        param, (height, width, scale, *_) = self._param, (*facts.flat, 1)
        shifts = np.indices(scores.shape[2:])[::-1].reshape(2, -1).T * param.feat_stride
        anchors = (np.tile(shifts, 2)[:, None] + self.anchors).reshape(-1, 4).astype(np.float32)
        scores = scores[0, len(self.anchors) :].transpose(1, 2, 0).ravel()
        boxes = from_centres(anchors, offsets[0].transpose(1, 2, 0).reshape(-1, 4), edge=1)
        boxes = boxes.clip(0, np.tile([width - 1, height - 1], 2))
        is_large = (boxes[:, 2:] - boxes[:, :2] + 1 >= param.min_size * scale).all(1)
        chosen = best_first(np.where(is_large, scores, -inf), -inf, param.pre_nms_topn or -1)
        chosen = chosen[
            non_max_suppression(boxes[chosen], param.nms_thresh, 1, most=param.post_nms_topn)
        ]
        return np.pad(boxes[chosen], ((0, 0), (1, 0))), scores[chosen, None]
