from collections.abc import Sequence

from ....backends.ir.expr import Expr, Shape, maximum, sqrt
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ....protos import caffe_pb2 as pb
from ...core.layer import Affine, Forward
from ...core.registry import register
from ...normalization.scaled_norm import BatchStatistics, ScaledNorm


@register("PSPNetBN")
class PSPNetBN(ScaledNorm):
    """The batch normalisation that PSPNet, ICNet and TSN call BN.

    The parameters are a scale, a shift, a running mean and a running biased variance, each
    (1, C, 1, 1). TRAIN uses the batch's statistics, and keeps `momentum` of the running ones. TEST
    uses the running ones. So does a `frozen` layer, and none of its parameters changes.
    With `unbiased_variance` the running variance is unbiased, as in GENet's CuDNNBatchNorm.
    """

    @property
    def eps(self) -> float:
        return self.spec.bn_param.eps

    def setup(self, shapes: Sequence[Shape]) -> None:
        param, entries = self.spec.bn_param, self.spec.param
        statistics = pb.FillerParameter(value=0), pb.FillerParameter(value=int(param.frozen))
        self.add_parameters(shapes[0], param.slope_filler, param.bias_filler, *statistics)
        while len(entries) < len(self.blobs):
            entries.add()
        for entry in entries[0 if param.frozen else 2 :]:
            entry.lr_mult = entry.decay_mult = 0

    def stored_standardisation(self) -> Affine | None:
        if self.is_training and not self.spec.bn_param.frozen:
            return None
        gain = 1 / sqrt(self.per_channel(3) + self.eps)
        return Affine(gain, -self.per_channel(2) * gain)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[BatchStatistics | None]:
        result, momentum = super().forward(ops, bottoms), self.spec.bn_param.momentum
        if result.saved and bottoms[0].size:
            variance: Expr = result.saved.variance
            if self.spec.bn_param.unbiased_variance:
                count = result.saved.part.count
                variance = variance * (count / maximum(count - 1, 1.0))
            for index, measured in ((2, result.saved.mean), (3, variance)):
                running = self.per_channel(index)
                new = ops.reshape(measured, running.shape)
                ops.assign(running, running * momentum + new * (1 - momentum))
        return result
