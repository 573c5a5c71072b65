from collections.abc import Sequence

from ..backends.expr import Expr, Shape, to_real
from ..backends.geometry import Window
from ..backends.program import Program
from ..backends.tensor import Tensor
from ..protos.fields import given_fields
from .layer import Count, Flow, Gradients, Layer
from .registry import register
from .windows import per_axis

_BLOCK = "pooling_param"


@register("Pooling")
class Pooling(Layer):
    """The maximum or the average of each window. The number of windows rounds up by default.

    With MAX, a second top gets each maximum's index within its plane.
    """

    top_count = Count(1, 2)
    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.pooling_param
        if param.pool == param.STOCHASTIC:
            raise self.error("STOCHASTIC pooling is not supported.", _BLOCK, "pool")
        if len(self.spec.top) > 1 and param.pool != param.MAX:
            raise self.error("only MAX pooling has a second top.")
        window = self._window_for(shapes[0])
        if any(min(window.divisors(axis)) <= 0 for axis in range(window.rank)):
            self.warn(
                "the last window lies outside the input, so MAX gives -3.4e38 there and AVE NaN. "
                "Set round_mode: FLOOR."
            )

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        self._window = self._window_for(bottoms[0].shape)
        self._winners = None
        if self._param.pool == self._param.AVE:
            return [ops.average_pool(bottoms[0], self._window)]
        y, self._winners = ops.max_pool(bottoms[0], self._window)
        return [y, to_real(self._winners)][: len(self.spec.top)]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        return [ops.pool_gradient(flow.gradients[0], self._window, self._winners)]

    def _window_for(self, shape: Shape) -> Window:
        if len(shape) < 3:
            raise self.error(f"expected a bottom of (batch, channels, spatial axes), got {shape}.")
        param, sizes, rank = self._param, shape[2:], len(shape) - 2
        stride = per_axis(self, _BLOCK, "stride", rank, 1)
        pad = per_axis(self, _BLOCK, "pad", rank, 0)
        if param.global_pooling:
            has_kernel = any(name.startswith("kernel") for name in given_fields(param))
            if has_kernel or any(pad) or set(stride) != {1}:
                raise self.error("global_pooling takes no kernel, pad or stride.", _BLOCK)
        kernel = (
            sizes if param.global_pooling else per_axis(self, _BLOCK, "kernel_size", rank, None)
        )
        if any(pad[a] and pad[a] >= kernel[a] for a in range(rank)):
            raise self.error(f"the pad {pad} must be smaller than the kernel {kernel}.", _BLOCK)

        output = []
        for a in range(rank):
            room = sizes[a] + 2 * pad[a] - kernel[a]
            count = (room if param.round_mode == param.FLOOR else room + stride[a] - 1) // stride[a]
            # Caffe drops a window that starts past the input only if some axis is padded.
            output.append(
                count if any(pad) and count * stride[a] >= sizes[a] + pad[a] else count + 1
            )
        if min(output) < 1:
            raise self.error(
                f"the kernel {kernel} does not fit into an input of {sizes} with pad {pad}. "
                "Use a larger input or a smaller kernel."
            )
        self.checked_shape(output)
        return Window(sizes, tuple(output), kernel, stride, pad, (1,) * rank)
