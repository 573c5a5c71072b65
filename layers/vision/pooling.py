from collections.abc import Sequence

from ...backends.ir.expr import Shape, to_real
from ...backends.ir.geometry import Window
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos.fields import given_fields
from ..core.layer import BackwardContext, Count, Forward, Gradients, Layer
from ..core.registry import register
from ..normalization.mask import real_part
from ..normalization.moments import MaskedAxes
from .pooling_methods import Pooled, PoolResult, pool, pooling_window, spatial_sizes
from .window_settings import per_axis

_BLOCK = "pooling_param"


@register("Pooling")
class Pooling(Layer):
    """The maximum or the average of each window, over any number of spatial axes.

    The number of windows rounds up, unless `round_mode` is FLOOR or `ceil_mode` false. With MAX,
    a second top gets each maximum's index within its plane.
    STOCHASTIC is for inputs that are not negative: in TRAIN it draws an element
    with a chance in proportion to its value, and in TEST it gives the mean of such draws.

    Beyond Caffe, global AVE pooling takes a mask as a second bottom, as for Mask, and then averages
    only the unmasked positions.
    """

    bottom_count = Count(1, 2)
    top_count = Count(1, 2)
    settings = (_BLOCK,)
    rereads_bottoms = slice(0)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.pooling_param
        if len(self.spec.top) > 1 and param.pool != param.MAX:
            raise self.error("only MAX pooling has a second top.")
        if len(shapes) > 1 and not (param.global_pooling and param.pool == param.AVE):
            raise self.error("only global AVE pooling takes a mask as a second bottom.")
        window = self.window_for(shapes[0])
        if any(min(window.divisors(axis)) <= 0 for axis in range(window.rank)):
            self.warn(
                "the last window lies outside the input, so MAX gives -3.4e38 there and AVE NaN. "
                "Set round_mode: FLOOR."
            )

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[MaskedAxes | Pooled]:
        window = self.window_for(bottoms[0].shape)
        if len(bottoms) > 1:
            part = real_part(self, ops, bottoms, range(2, bottoms[0].rank))
            return Forward([part.mean(ops, bottoms[0])], part)
        pooled = pool(self, ops, bottoms[0], self._param.pool, window, self.random_key)
        if len(self.spec.top) == 1:
            return Forward([pooled.y], pooled)
        assert isinstance(pooled, PoolResult)
        assert pooled.argmax_indices is not None
        return Forward([pooled.y, to_real(pooled.argmax_indices)], pooled)

    def backward(self, ops: Program, context: BackwardContext[MaskedAxes | Pooled]) -> Gradients:
        saved = context.saved
        if isinstance(saved, MaskedAxes):
            share = ops.map(context.gradients[0] / saved.count)
            x = context.bottoms[0]
            return [ops.like(saved.masked(share.broadcast_to(x.shape)), x)]
        return [saved.gradient(ops, context.gradients[0])]

    def window_for(self, shape: Shape) -> Window:
        param, sizes = self._param, spatial_sizes(self, shape)
        rank = len(sizes)
        stride = per_axis(self, _BLOCK, "stride", rank, 1)
        pad = per_axis(self, _BLOCK, "pad", rank, 0)
        if param.global_pooling:
            has_kernel = any(name.startswith("kernel") for name in given_fields(param))
            if has_kernel or any(pad) or set(stride) != {1}:
                raise self.error("global_pooling takes no kernel, pad or stride.", _BLOCK)
        kernel = (
            sizes if param.global_pooling else per_axis(self, _BLOCK, "kernel_size", rank, None)
        )
        if any(pad[a] >= kernel[a] for a in range(rank)):
            raise self.error(f"the pad {pad} must be smaller than the kernel {kernel}.", _BLOCK)
        rounds_up = param.round_mode == param.CEIL and param.ceil_mode
        return pooling_window(self, sizes, kernel, stride, pad, rounds_up)
