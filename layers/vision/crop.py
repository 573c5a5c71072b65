from collections.abc import Sequence

from ...backends.ir.expr import zeros
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Forward, Gradients, Layer, exactly
from ..core.registry import register

_BLOCK = "crop_param"
Slices = tuple[slice, ...]


@register("Crop")
class Crop(Layer):
    """Cuts the first bottom down to the sizes of the second, on `axis` (2 by default) and after.

    The cut starts at `offset`, which is given once or for each of those axes. Only the shape of
    the second bottom is used. In a net of [HED or RCF](forks.md#edge-detection), an AutoCrop or a
    Crop with no `crop_param` gets the offsets that align its bottoms.
    """

    bottom_count = exactly(2)
    settings = (_BLOCK,)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Slices]:
        x, model = bottoms
        axis = self.axis(self.spec.crop_param.axis, x.shape)
        if model.rank < x.rank:
            message = f"the second bottom needs {x.rank} axes like the first, but has shape"
            raise self.error(f"{message} {model.shape}.")
        window = [slice(None)] * axis
        for a, offset in enumerate(self.offsets(x.rank - axis), axis):
            if offset + model.shape[a] > x.shape[a]:
                raise self.error(
                    f"on axis {a}, a crop of {model.shape[a]} at offset {offset} does not fit into "
                    f"{x.shape[a]}. The first bottom is the one that is cut."
                )
            window.append(slice(offset, offset + model.shape[a]))
        return Forward([x[*window]], tuple(window))

    def backward(self, ops: Program, context: BackwardContext[Slices]) -> Gradients:
        x, window = context.bottoms[0], context.saved
        dx = ops.like(zeros(x.shape), x)
        ops.assign(dx[window], context.gradients[0])
        return [dx]

    def offsets(self, count: int) -> list[int]:
        """Return where the crop starts on each of the `count` cropped axes."""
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

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Slices]:
        (x,), cuts = bottoms, list(self.spec.crop_center_param.crop_size)
        if len(cuts) != x.rank or any(2 * cut > n for cut, n in zip(cuts, x.shape, strict=True)):
            raise self.error(f"a crop_size of {cuts} does not fit {x.shape}.", *self.settings)
        window = tuple(slice(cut, n - cut) for cut, n in zip(cuts, x.shape, strict=True))
        return Forward([x[window]], window)
