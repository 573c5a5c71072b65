from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ....backends.ir.expr import Shape, zeros
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, gather
from ...core.indices import read_indices
from ...core.layer import BackwardContext, Forward, Gradients
from ...core.registry import register
from ...loss.base import Loss

_BLOCK = "center_loss_param"


class _Saved(NamedTuple):
    labels: Tensor  # (samples, 1)
    differences: Tensor  # (samples, features)


@register("CenterLoss")
class CenterLoss(Loss):
    """caffe-face's loss: half the mean squared distance of features from their class's centre.

    The parameter holds the centres, (num_output, features). As in the fork, the diff of a centre is
    not its gradient, but the sum of (centre - x) over its n samples, divided by n + 1, whatever the
    loss weight is.
    """

    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.center_loss_param
        if param.num_output == 0:
            raise self.error(f"set num_output in {_BLOCK} to the number of classes.", _BLOCK)
        features = prod(shapes[0][self.axis(param.axis, shapes[0]) :])
        self.add_blob((param.num_output, features), param.center_filler)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        (x, given), centres = bottoms, self.blobs[0].data
        rows, (classes, features) = self.as_rows(ops, x), centres.shape
        if rows.shape != (given.size, features):
            raise self.error(
                f"each sample needs {features} features and one label, "
                f"but the bottoms have shapes {x.shape} and {given.shape}."
            )
        column = ops.reshape(given, (given.size, 1))
        labels = ops.map(read_indices(self, ops, column, classes, f"num_output: {classes}"))
        differences = ops.map(rows - gather(centres, labels, 0))
        loss = ops.sum(differences * differences) / (2 * self.batch_size(x))
        return Forward([loss], _Saved(labels, differences))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        x, (labels, differences) = context.bottoms[0], context.saved
        classes = self.blobs[0].shape[0]
        dx = differences * (context.gradients[0] / self.batch_size(x))
        sums = ops.scatter_add(differences, labels[:, 0], classes)
        counts = ops.scatter_add(zeros(labels.shape) + 1, labels[:, 0], classes)
        return [ops.reshape(dx, x.shape), None, -sums / (counts + 1)]
