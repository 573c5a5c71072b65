from collections.abc import Sequence

from ...backends.ir.expr import Expr, Shape, maximum, minimum, where
from ..core.registry import register
from .base import Elementwise


@register("ReLU")
class ReLU(Elementwise):
    """max(x, 0), or a leaky slope below zero."""

    settings = ("relu_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self.rereads_tops = self.is_in_place  # The top is then the bottom that Caffe reads.

    def value(self, x: Expr) -> Expr:
        slope = self.spec.relu_param.negative_slope
        return where(x > 0, x, x * slope) if slope else maximum(x, 0)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        slope = self.spec.relu_param.negative_slope
        return where((x if slope < 0 else y) > 0, dy, dy * slope if slope else 0)


@register("ReLU6")
class ReLU6(Elementwise):
    """MobileNet's min(max(x, 0), 6), or with a leaky slope below zero."""

    settings = ("relu6_param",)

    def value(self, x: Expr) -> Expr:
        slope = self.spec.relu6_param.negative_slope
        return minimum(where(x > 0, x, x * slope) if slope else maximum(x, 0), 6)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return where(x > 0, where(x < 6, dy, 0), dy * self.spec.relu6_param.negative_slope)
