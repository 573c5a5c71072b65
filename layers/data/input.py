from collections.abc import Sequence

from ...backends.ir.expr import Shape
from ..core.blob import Blob
from ..core.registry import register
from .source import Source


@register("Input")
class Input(Source):
    """Tops that the caller fills. Give one shape for all, or one for each."""

    settings = ("input_param",)
    takes_input = True

    def setup(self, shapes: Sequence[Shape]) -> None:
        given = [self.checked_shape(shape.dim) for shape in self.spec.input_param.shape] or [(0,)]
        tops = len(self.spec.top)
        if len(given) not in (1, tops):
            raise self.error(f"there are {len(given)} shapes for {tops} tops.", "input_param")
        self.inputs = [Blob(given[top % len(given)]) for top in range(tops)]
