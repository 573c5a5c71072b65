from ....backends.ir.expr import Shape, to_real
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, positions_along
from ...core.registry import register
from ...vision.interp import Interp


@register("UpsampleTo")
class UpsampleTo(Interp):
    """The Upsample that converters from ONNX write, with a `mode`: NEAREST, or Interp's BILINEAR.

    The top has the size of a second bottom, or `height` and `width`, or else `height_scale` and
    `width_scale` times that of the first.
    """

    settings = ("upsample_param",)

    def _sizes(self, sizes: Shape) -> Shape:
        param = self.spec.upsample_param
        if param.height and param.width:
            return param.height, param.width
        if not (param.scale_h and param.scale_w):
            message = "set height and width, or height_scale and width_scale."
            raise self.error(message, *self.settings)
        return sizes[0] * param.scale_h, sizes[1] * param.scale_w

    def _blend(self, ops: Program, old: int, new: int) -> Tensor:
        param = self.spec.upsample_param
        if param.mode == param.BILINEAR:
            return super()._blend(ops, old, new)
        source, target = (positions_along((old, new), axis) for axis in (0, 1))
        past = target * old - source * new
        return ops.map(to_real((past >= 0) & (past < new)))
