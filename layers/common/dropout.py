from collections.abc import Sequence

from ...backends.ir.expr import Shape, where
from ...backends.ir.program import Program
from ...backends.ir.random import uniform
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register


@register("Dropout")
class Dropout(Layer):
    """In TRAIN, zeroes each element with probability `dropout_ratio` and scales up the rest.

    With `scale_train: false`, as in Faster R-CNN's ZF net, TEST scales everything down instead.
    """

    settings = ("dropout_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._ratio = self.spec.dropout_param.dropout_ratio
        if not self.is_training and self.spec.dropout_param.scale_train:
            self.factor = 1.0  # Whatever the ratio is, as in Caffe.
            return
        if not 0 <= self._ratio < 1:
            message = f"dropout_ratio is {self._ratio:g}, but must be at least 0 and below 1."
            raise self.error(message, "dropout_param", "dropout_ratio")
        kept = 1 - self._ratio
        factors = (1 / kept, 1.0) if self.spec.dropout_param.scale_train else (1.0, kept)
        self.factor = factors[not self.is_training]

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor | None]:
        (x,) = bottoms
        if not self.is_training:
            return Forward([x if self.factor == 1 else x * self.factor], None)
        survives = uniform(self.random_key, x.shape) >= self._ratio
        mask = ops.like(where(survives, self.factor, 0), x)
        return Forward([x * mask], mask)

    def backward(self, ops: Program, context: BackwardContext[Tensor | None]) -> Gradients:
        (dy,), mask = context.gradients, context.saved
        if mask is None:
            return [dy if self.factor == 1 else dy * self.factor]
        return [dy * mask]
