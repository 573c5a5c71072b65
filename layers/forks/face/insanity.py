from collections.abc import Sequence
from math import inf, log

from ....backends.ir.expr import Shape, where
from ....backends.ir.program import Program
from ....backends.ir.random import uniform
from ....backends.ir.tensor import Tensor
from ...core.layer import BackwardContext, Forward, Gradients, Layer
from ...core.registry import register

_BLOCK = "insanity_param"


@register("Insanity")
class Insanity(Layer):
    """The randomised leaky ReLU of happynear/caffe-windows: x above zero, and x / a elsewhere.

    In TRAIN, each element draws its a uniformly between `lb` and `ub`. TEST uses the mean of 1 / a.
    """

    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        low, high = self.spec.insanity_param.lb, self.spec.insanity_param.ub
        if not (0 < low < high < inf or -inf < low < high < 0):
            message = f"lb is {low:g} and ub is {high:g}. Give lb below ub, on one side of 0."
            raise self.error(message, _BLOCK)
        self.mean_slope = log(high / low) / (high - low)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor | float]:
        (x,), param = bottoms, self.spec.insanity_param
        slope: Tensor | float = self.mean_slope
        if self.is_training:
            divisor = uniform(self.random_key, x.shape) * (param.ub - param.lb) + param.lb
            slope = ops.like(1 / divisor, x)
        return Forward([where(x > 0, x, x * slope)], slope)

    def backward(self, ops: Program, context: BackwardContext[Tensor | float]) -> Gradients:
        (x,), (dy,) = context.bottoms, context.gradients
        return [where(x > 0, dy, dy * context.saved)]
