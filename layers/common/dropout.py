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
    With Bayesian SegNet's `sample_weights_test`, TEST does what TRAIN does.
    """

    settings = ("dropout_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.dropout_param
        self.is_random = self.is_training or param.sample_weights_test
        if not self.is_random and param.scale_train:
            self.factor = 1.0  # Whatever the ratio is, as in Caffe.
            return
        kept = 1 - checked_ratio(self, "dropout_param")
        if param.scale_train:
            self.factor = 1 / kept
        else:
            self.factor = 1.0 if self.is_random else kept

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor | None]:
        (x,) = bottoms
        if not self.is_random:
            return Forward([x if self.factor == 1 else x * self.factor], None)
        mask = dropout_mask(self, ops, x, self.spec.dropout_param.dropout_ratio, self.factor)
        return Forward([x * mask], mask)

    def backward(self, ops: Program, context: BackwardContext[Tensor | None]) -> Gradients:
        (dy,), mask = context.gradients, context.saved
        if mask is None:
            return [dy if self.factor == 1 else dy * self.factor]
        return [dy * mask]


def checked_ratio(layer: Layer, block: str) -> float:
    ratio: float = getattr(layer.spec, block).dropout_ratio
    if not 0 <= ratio < 1:
        message = f"dropout_ratio is {ratio:g}, but must be at least 0 and below 1."
        raise layer.error(message, block, "dropout_ratio")
    return ratio


def dropout_mask(layer: Layer, ops: Program, x: Tensor, ratio: float, factor: float) -> Tensor:
    """Return a mask like `x` that is 0 with the probability `ratio`, and otherwise `factor`."""
    return ops.like(where(uniform(layer.random_key, x.shape) >= ratio, factor, 0), x)
