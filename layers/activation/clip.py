from collections.abc import Sequence

from ...backends.ir.expr import Expr, Shape, maximum, minimum, where
from ..core.registry import register
from .base import Elementwise

_BLOCK = "clip_param"


@register("Clip")
class Clip(Elementwise):
    """x, clamped between `min` and `max`. The gradient passes at the bounds too."""

    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.clip_param
        if not (param.HasField("min") and param.HasField("max")):
            raise self.error(f"set min and max in {_BLOCK}.", _BLOCK)
        if not param.min <= param.max:
            raise self.error(
                f"min is {param.min:g}, but must not be above max, {param.max:g}.", _BLOCK
            )
        self._low, self._high = param.min, param.max

    def value(self, x: Expr) -> Expr:
        return maximum(minimum(x, self._high), self._low)

    def gradient(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return where((x >= self._low) & (x <= self._high), dy, 0)
