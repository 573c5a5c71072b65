from collections.abc import Sequence
from math import inf

from ...backends.ir.expr import Expr, Shape, maximum, to_real, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, positions_along
from ...protos import caffe_pb2 as pb
from ..core.layer import Count, Layer
from ..core.registry import register
from .steps import Steps, check_series

Statistic = pb.RocketPoolingParameter
_BLOCK = "rocket_pooling_param"


@register("RocketPooling")
class RocketPooling(Layer):
    """Statistics of the steps at which each channel exceeds each of its thresholds. Not in Caffe.

    The bottom is (N, C, T), and a second bottom may be a [mask](#mask). The one parameter holds the
    thresholds, as (`num_thresholds`, C). The top is (N, statistics, `num_thresholds`, C). These
    are the pooling operators of MiniRocket and MultiRocket. No gradient passes.

    Each `statistic` is one of these:

    - `PROPORTION`, the default: the fraction of the steps that are above the threshold.
    - `MEAN_EXCESS`: their mean distance from it.
    - `MEAN_POSITION`: their mean position, from -0.5 at the series' start to 0.5 at its end.
    - `MEAN_RUN`: the mean length of their unbroken runs, as a fraction of the series.

    Each is 0 if no step is above the threshold.
    """

    bottom_count = Count(1, 2)
    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.rocket_pooling_param
        check_series(self, shapes[0])
        if param.num_thresholds == 0:
            raise self.error("num_thresholds must be at least 1.", _BLOCK, "num_thresholds")
        self.add_blob((param.num_thresholds, shapes[0][1]), param.threshold_filler)

    @property
    def statistics(self) -> Sequence[int]:
        return self.spec.rocket_pooling_param.statistic or [Statistic.PROPORTION]

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        steps, thresholds = Steps.of(self, ops, bottoms, -inf), self.blobs[0].data
        (batch, _, length, channels), x = steps.x.shape, steps.x
        if channels != thresholds.shape[1]:
            raise self.error(f"expected {thresholds.shape[1]} channels, but got {channels}.")
        level = thresholds[None, :, None]
        is_above = x > level
        count = ops.sum(is_above, 2)
        sums: dict[int, Tensor] = {}
        # The sums come first, one after another, so that a back end can join them into one pass.
        if Statistic.MEAN_EXCESS in self.statistics:
            sums[Statistic.MEAN_EXCESS] = ops.sum(where(is_above, x - level, 0), 2)
        if Statistic.MEAN_POSITION in self.statistics:
            position = to_real(positions_along((1, 1, length, 1), 2)) + 0.5
            sums[Statistic.MEAN_POSITION] = ops.sum(where(is_above, position, 0), 2)
        if Statistic.MEAN_RUN in self.statistics:
            starts = (x[:, :, 1:] > level) & ~(x[:, :, :-1] > level)
            sums[Statistic.MEAN_RUN] = ops.sum(starts, 2)

        def value(statistic: int) -> Expr:
            if statistic == Statistic.PROPORTION:
                return count / steps.count
            if statistic == Statistic.MEAN_EXCESS:
                return sums[statistic] / maximum(count, 1)
            if statistic == Statistic.MEAN_POSITION:
                return (sums[statistic] / steps.count - 0.5 * count) / maximum(count, 1)
            runs = sums[statistic] + to_real(x[:, :, :1] > level)
            return count / steps.count / maximum(runs, 1)

        top = ops.empty((batch, len(self.statistics), *thresholds.shape))
        values = map(value, self.statistics)
        ops.assign_all([(top[:, n, :, None], each) for n, each in enumerate(values)])
        return [top]
