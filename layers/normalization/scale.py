"""Scale and Bias, whose operand is a parameter or a second bottom."""

from collections.abc import Sequence

from ...backends.ir.expr import Constant, Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos import caffe_pb2 as pb
from ..core.broadcasts import aligned, summed_to
from ..core.layer import Affine, BackwardContext, Count, Gradients, Layer
from ..core.registry import register


class _Broadcasting(Layer):
    bottom_count = Count(1, 2)

    @property
    def _param(self) -> pb.ScaleParameter | pb.BiasParameter:
        raise NotImplementedError

    def _add_operand(self, shapes: Sequence[Shape], start: float) -> Shape:
        """Add the parameter unless a second bottom replaces it, and return the operand's shape."""
        param, (block,) = self._param, self.settings
        if len(shapes) == 2:
            if param.HasField("filler"):
                self.warn("filler has no effect when there is a second bottom.", block, "filler")
            if param.HasField("num_axes") and param.num_axes not in (-1, len(shapes[1])):
                message = "num_axes has no effect when there is a second bottom."
                self.warn(message, block, "num_axes")
            return shapes[1]
        rest = shapes[0][self.axis(param.axis, shapes[0]) :] if param.num_axes else ()
        if not -1 <= param.num_axes <= len(rest):
            raise self.error(
                f"num_axes is {param.num_axes}, but a bottom of shape {shapes[0]} has {len(rest)} "
                f"from axis {param.axis} on. Use -1 for all of them.",
                block,
                "num_axes",
            )
        filler = param.filler if param.HasField("filler") else pb.FillerParameter(value=start)
        return self.add_blob(rest if param.num_axes == -1 else rest[: param.num_axes], filler).shape

    def _operands(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """Return the second bottom and the parameters, in the order of their gradients."""
        return [*bottoms[1:], *(blob.data for blob in self.blobs)]

    def _first_axis(self, operand: Tensor, x: Tensor) -> int:
        axis = self.axis(self._param.axis, x.shape) if operand.rank else 0
        if x.shape[axis : axis + operand.rank] != operand.shape:
            raise self.error(
                f"an operand of shape {operand.shape} does not match a bottom of shape {x.shape} "
                f"from axis {axis} on. Set axis to where they line up."
            )
        return axis

    def _broadcast(self, ops: Program, operand: Tensor, x: Tensor) -> Tensor:
        spread = aligned(operand, self._first_axis(operand, x), x.rank)
        # It is read many times, so it pays to lay it out once as the bottom is.
        return ops.dense(spread, x.order) if operand.size < x.size else spread

    def affine(self, ops: Program) -> Affine | None:
        if len(self.spec.bottom) > 1 or self._param.axis != 1 or len(self.blobs[0].shape) > 1:
            return None
        given: list[Expr] = [blob.data for blob in self.blobs]
        if isinstance(self, Bias):
            return Affine(Constant(1.0), given[0])
        return Affine(given[0], given[1] if len(given) > 1 else Constant(0.0))

    def _gradient(self, ops: Program, value: Expr, operand: Tensor, x: Tensor) -> Tensor:
        return summed_to(ops, value, self._first_axis(operand, x), operand.shape)


@register("Bias")
class Bias(_Broadcasting):
    """Adds a bias that matches the bottom from `axis` on, and is repeated along the other axes.

    The bias is a second bottom, or else a parameter that covers `num_axes` axes and starts at 0.
    """

    settings = ("bias_param",)

    @property
    def _param(self) -> pb.BiasParameter:
        return self.spec.bias_param

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._add_operand(shapes, start=0)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        x, (bias,) = bottoms[0], self._operands(bottoms)
        return [x + self._broadcast(ops, bias, x)]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        x, (bias,), (dy,) = context.bottoms[0], self._operands(context.bottoms), context.gradients
        return [dy, self._gradient(ops, dy, bias, x)]


@register("Scale")
class Scale(_Broadcasting):
    """Multiplies by a scale that matches the bottom from `axis` on, and is repeated elsewhere.

    The scale is a second bottom, or else a parameter that covers `num_axes` axes and starts at 1.
    `bias_term` adds a learned bias of the same shape, which starts at 0.
    """

    settings = ("scale_param",)

    @property
    def _param(self) -> pb.ScaleParameter:
        return self.spec.scale_param

    def setup(self, shapes: Sequence[Shape]) -> None:
        shape = self._add_operand(shapes, start=1)
        if self._param.bias_term:
            self.add_blob(shape, self._param.bias_filler)
        elif self._param.HasField("bias_filler"):
            message = "bias_filler has no effect without bias_term: true."
            self.warn(message, "scale_param", "bias_filler")

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        x, (scale, *bias) = bottoms[0], self._operands(bottoms)
        y = x * self._broadcast(ops, scale, x)
        return [y + self._broadcast(ops, bias[0], x) if bias else y]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        x, (scale, *bias), (dy,) = (
            context.bottoms[0],
            self._operands(context.bottoms),
            context.gradients,
        )
        gradients = [dy * self._broadcast(ops, scale, x), self._gradient(ops, dy * x, scale, x)]
        return [*gradients, self._gradient(ops, dy, bias[0], x)] if bias else gradients
