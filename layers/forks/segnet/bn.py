from collections.abc import Sequence

from ....backends.ir.expr import Constant, Shape, zeros
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.layer import Affine, BackwardContext, Count, Forward, Gradients
from ...core.registry import register
from ...normalization.scaled_norm import BatchStatistics, ScaledNorm


@register("BN")
class BN(ScaledNorm):
    """The batch normalisation of SegNet and ENet, which stores a scale and a shift, (1, C, 1, 1).

    With `bn_mode: LEARN` it first standardises by the batch's statistics, in TEST too. A second
    and a third top then get the mean and the biased variance, from which the projects'
    compute_bn_statistics.py makes the weights for `INFERENCE`. That mode is x * scale + shift.

    A BN with the fields of PSPNet's is [read as](forks.md#segmentation) a PSPNetBN.
    """

    top_count = Count(1, 3)

    @property
    def eps(self) -> float:
        return 1e-9

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.bn_param
        self.add_parameters(shapes[0], param.scale_filler, param.shift_filler)

    def stored_standardisation(self) -> Affine | None:
        param = self.spec.bn_param
        return None if param.bn_mode == param.LEARN else Affine(Constant(1.0), Constant(0.0))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[BatchStatistics | None]:
        result, shape = super().forward(ops, bottoms), self.blobs[0].shape
        batch = result.saved
        statistics = (batch.mean, batch.variance) if batch else (zeros(shape), zeros(shape))
        wanted = [ops.reshape(each, shape) for each in statistics[: len(self.spec.top) - 1]]
        return Forward([*result.tops, *wanted], batch)

    def backward(self, ops: Program, context: BackwardContext[BatchStatistics | None]) -> Gradients:
        dx, *parameter_gradients = super().backward(ops, context)
        assert dx is not None
        if batch := context.saved:
            # Those of the mean and of the variance, times the number of pixels.
            slopes = Constant(1.0), 2 * (context.bottoms[0] - batch.mean)
            for dy, slope in zip(context.gradients[1:], slopes, strict=False):
                dx = dx + ops.reshape(dy / batch.part.count, batch.mean.shape) * slope
        return [dx, *parameter_gradients]
