from math import inf, log

import numpy as np

from ...core.host import Blobs, HostLayer
from ...core.layer import Count, at_least
from ...core.registry import register
from ...detection.boxes import Array, best_first, non_max_suppression

_BLOCK = "box_output_param"


@register("BoxOutput")
class BoxOutput(HostLayer):
    """MS-CNN's regions, from maps of (N, classes + 4, H, W) with the background first.

    Each bottom has a `field_w`, a `field_h` and a `downsample_rate`. A cell's score is that of its
    best class less the background's, and its last four channels move and scale a box of the field's
    size. The top is (regions, 5, 1, 1), in rows of the image's index and the corners. A second top
    has the score as a sixth column. `nms_type` must be "IOU". No gradient passes.
    """

    bottom_count = at_least(1)
    top_count = Count(1, 2)
    settings = (_BLOCK, "bbox_reg_param")
    # The fork's rows in each top if no region is left.
    placeholders = (np.array([[0.0, 1, 1, 10, 10]]), np.zeros((1, 6)))

    def prepare(self, bottoms: Blobs, tops: Blobs) -> None:
        self._param = param = self.spec.box_output_param
        lists = param.field_w, param.field_h, param.downsample_rate
        if any(len(each) != len(bottoms) or 0 in each for each in lists):
            message = "give each bottom a field_w, a field_h and a downsample_rate above 0."
            raise self.error(message, _BLOCK)
        if not (0 < param.field_xyr < inf and 1 <= param.field_whr < inf):
            raise self.error("field_xyr must be above 0, and field_whr at least 1.", _BLOCK)
        if param.nms_type != "IOU":
            raise self.error('only nms_type: "IOU" is supported.', _BLOCK, "nms_type")
        means, deviations = self.spec.bbox_reg_param.bbox_mean, self.spec.bbox_reg_param.bbox_std
        if (len(means), len(deviations)) not in ((0, 0), (4, 4)):
            raise self.error("give four of both bbox_mean and bbox_std, or none.", "bbox_reg_param")
        self.means = np.array(means or [0] * 4, np.float32)
        self.deviations = np.array(deviations or [1] * 4, np.float32)
        self.limits = np.repeat([1 / param.field_xyr, log(param.field_whr)], 2).astype(np.float32)
        self.fields = np.array([param.field_w, param.field_h], np.float32).T

    def reshape(self, bottoms: Blobs, tops: Blobs) -> None:
        shapes = [bottom.shape for bottom in bottoms]
        if any(len(shape) != 4 or shape[1] < 6 or shape[:2] != shapes[0][:2] for shape in shapes):
            raise self.error(
                f"it takes maps of (N, classes + 4, H, W) that agree in N and in having two or "
                f"more classes, not {shapes}."
            )
        for top, width in zip(tops, (5, 6), strict=False):
            top.reshape(1, width, 1, 1)

    def compute(self, bottoms: Blobs, tops: Blobs) -> None:
        rows = np.empty((0, 6))
        for image, maps in enumerate(zip(*(bottom.data for bottom in bottoms), strict=True)):
            found = self._select(np.vstack([self._decode(x, n) for n, x in enumerate(maps)]))
            rows = np.vstack([rows, np.insert(found, 0, image, axis=1)])
        results = (rows[:, :5], rows) if len(rows) else self.placeholders
        for top, result in zip(tops, results, strict=False):
            top.reshape(*result.shape, 1, 1)
            top.data[:, :, 0, 0] = result

    def _decode(self, x: Array, index: int) -> Array:
        """Return the corners and the score of each cell of one map. A small box scores -inf."""
        param, field = self._param, self.fields[index]
        cells, rate = x.reshape(len(x), -1).T, param.downsample_rate[index]
        moves = (cells[:, -4:] * self.deviations + self.means).clip(-self.limits, self.limits)
        places = np.indices(x.shape[1:], np.float32)[::-1].reshape(2, -1).T
        sizes = field * np.exp(moves[:, 2:])
        # A box that passes the left or the top edge is moved inside, and not cut.
        starts = np.maximum(moves[:, :2] * field + (places + 0.5) * rate - sizes / 2, 0)
        sizes = np.minimum(sizes, np.array(x.shape[:0:-1], np.float32) * rate - starts)
        scores = cells[:, 1:-4].max(1) - cells[:, 0]
        is_kept = (scores >= param.fg_thr) & (sizes >= param.min_size).all(1)
        return np.column_stack([starts, starts + sizes, np.where(is_kept, scores, -inf)])

    def _select(self, candidates: Array) -> Array:
        param, rows = self._param, candidates[::-1]  # Of equal scores, the fork takes the later.
        rows = rows[best_first(rows[:, 4], -inf, param.max_nms_num or -1)]
        most = param.max_post_nms_num or -1
        return rows[non_max_suppression(rows[:, :4], param.iou_thr, most=most)]
