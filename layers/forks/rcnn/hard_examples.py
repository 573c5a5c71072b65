"""R-FCN's online hard example mining: losses for each region, and the choice of the hardest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....backends.ir.expr import Expr, Shape, where, zeros
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.layer import BackwardContext, Count, Forward, Gradients, Layer, exactly
from ...core.registry import register
from ...loss.base import Loss
from ...loss.labels import normaliser
from ...loss.smooth_l1_loss import smooth_l1
from ...loss.softmax_loss import SoftmaxWithLoss, cross_entropy


@register("SoftmaxWithLossOHEM")
class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """SoftmaxWithLoss with a third top, shaped like the labels, for each prediction's loss.

    No gradient passes through that top.
    """

    top_count = Count(1, 3)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Any]:
        result = super().forward(ops, bottoms)
        if len(self.spec.top) < 3:
            return result
        labels = result.saved.labels
        losses = where(labels.counted, cross_entropy(labels, result.saved.probabilities), 0)
        return Forward([*result.tops, ops.reshape(losses, bottoms[1].shape)], result.saved)

    def backward(self, ops: Program, context: BackwardContext[Any]) -> Gradients:
        return super().backward(ops, replace(context, gradients=context.gradients[:2]))


@register("SmoothL1LossOHEM")
class SmoothL1LossOHEM(Loss):
    """SmoothL1Loss with `sigma` 1, divided as `loss_param` says. A third bottom weighs a - b.

    A second top, (N, 1, H, W), gets the sums over the channels. No gradient passes through it.
    """

    bottom_count = Count(2, 3)
    top_count = Count(1, 2)
    settings = ("loss_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Expr]:
        a, param = bottoms[0], self.spec.loss_param
        b, *weights = (self.shaped_like(ops, other, a) for other in bottoms[1:])
        weight = weights[0] if weights else 1
        losses, slope = smooth_l1((a - b) * weight, 1)
        sums = ops.sum(losses, self.axis(1, a.shape))
        divisor = normaliser(ops, param, zeros(sums.shape) + 1, a.shape[0], param.VALID)
        tops = [ops.sum(sums) / divisor, ops.reshape(sums, _four_axes(sums.shape))]
        return Forward(tops[: len(self.spec.top) or 1], slope * weight / divisor)

    def backward(self, ops: Program, context: BackwardContext[Expr]) -> Gradients:
        da = context.saved * context.gradients[0]
        return [da, ops.reshape(-da, context.bottoms[1].shape)]


@register("BoxAnnotatorOHEM")
class BoxAnnotatorOHEM(Layer):
    """Keeps the `roi_per_img` regions of each image that have the largest losses.

    The bottoms are regions, their losses, their labels and the weights of their boxes' losses.
    The tops are the last two, with `ignore_label` and 0 for all other regions. If losses are equal,
    the first is kept. No gradient passes.
    """

    bottom_count = exactly(4)
    top_count = exactly(2)
    settings = ("box_annotator_ohem_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        if self.spec.box_annotator_ohem_param.roi_per_img == 0:
            raise self.error(f"set roi_per_img in {self.settings[0]}.", *self.settings)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        shapes = [_four_axes(bottom.shape) for bottom in bottoms]
        count, _, *sides = shapes[0]
        if shapes != [(count, channels, *sides) for channels in (5, 1, 1, shapes[3][1])]:
            raise self.error(
                "it takes regions of (R, 5), a loss and a label for each, and weights of (R, C), "
                f"not {[bottom.shape for bottom in bottoms]}."
            )
        regions, losses, labels, weights = (
            ops.reshape(bottom, shape) for bottom, shape in zip(bottoms, shapes, strict=True)
        )
        (kept,) = ops.host(self._hardest, [regions[:, :1], losses], [losses.shape])
        ignored = self.spec.box_annotator_ohem_param.ignore_label
        return [where(kept > 0, labels, ignored), where(kept > 0, weights, 0)]

    def _hardest(self, images: NDArray[Any], losses: NDArray[Any]) -> list[NDArray[Any]]:
        """Returns 1 for each region that is kept, and 0 for the others."""
        order = np.lexsort((-losses.ravel(), images.ravel()))
        sorted_images = images.ravel()[order]
        ranks = np.arange(order.size) - np.searchsorted(sorted_images, sorted_images)
        kept = np.zeros(order.size, losses.dtype)
        kept[order] = ranks < self.spec.box_annotator_ohem_param.roi_per_img
        return [kept.reshape(losses.shape)]


def _four_axes(shape: Shape) -> Shape:
    return (*shape, *[1] * (4 - len(shape)))
