from collections.abc import Sequence

from ..backends.expr import Expr, zeros
from ..backends.program import Program
from ..backends.tensor import Tensor
from .layer import Flow, Gradients, Layer, exactly
from .registry import register

_BLOCK = "crop_param"


@register("Crop")
class Crop(Layer):
    """Cuts the first bottom down to the sizes of the second, on `axis` (2 by default) and after.

    The cut starts at `offset`, which is given once or for each of those axes. Only the shape of
    the second bottom is used.
    """

    bottom_count = exactly(2)
    settings = (_BLOCK,)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        x, model = bottoms
        axis = self.axis(self.spec.crop_param.axis, x.shape)
        if model.rank < x.rank:
            message = f"the second bottom needs {x.rank} axes like the first, but has shape"
            raise self.error(f"{message} {model.shape}.")
        window = [slice(None)] * axis
        for a, offset in enumerate(self._offsets(x.rank - axis), axis):
            if offset + model.shape[a] > x.shape[a]:
                raise self.error(
                    f"on axis {a}, a crop of {model.shape[a]} at offset {offset} does not fit into "
                    f"{x.shape[a]}. The first bottom is the one that is cut."
                )
            window.append(slice(offset, offset + model.shape[a]))
        self.window = tuple(window)
        return [x[self.window]]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        x = flow.bottoms[0]
        dx = ops.like(zeros(x.shape), x)
        ops.assign(dx[self.window], flow.gradients[0])
        return [dx]

    def _offsets(self, count: int) -> list[int]:
        offsets = list(self.spec.crop_param.offset) or [0]
        if len(offsets) not in (1, count):
            message = f"offset is given {len(offsets)} times, but {count} axes are cropped."
            raise self.error(f"{message} Give one for all, or one for each.", _BLOCK, "offset")
        return offsets * count if len(offsets) == 1 else offsets


@register("CropCenter")
class CropCenter(Crop):
    """waifu2x's crop, which cuts `crop_size` from both ends of each axis. Give one for each."""

    bottom_count = exactly(1)
    settings = ("crop_center_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (x,), cuts = bottoms, list(self.spec.crop_center_param.crop_size)
        if len(cuts) != x.rank or any(2 * cut > n for cut, n in zip(cuts, x.shape, strict=True)):
            raise self.error(f"a crop_size of {cuts} does not fit {x.shape}.", *self.settings)
        self.window = tuple(slice(cut, n - cut) for cut, n in zip(cuts, x.shape, strict=True))
        return [x[self.window]]
