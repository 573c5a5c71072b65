from collections.abc import Sequence
from typing import NamedTuple

from ...backends.ir.expr import Constant, Expr, Shape, equal, maximum, sqrt, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos import caffe_pb2 as pb
from ..core.broadcasts import aligned
from ..core.layer import Affine, BackwardContext, Count, Forward, Gradients, Layer
from ..core.registry import register
from .mask import real_part
from .moments import MaskedAxes


class _Saved(NamedTuple):
    part: MaskedAxes
    gain: Tensor  # 1 / sqrt(variance + eps)
    plain: Expr  # the result before any learned scale and bias


@register("BatchNorm")
class BatchNorm(Layer):
    """(x - mean) / sqrt(variance + `eps`) for each channel. Follow it with Scale to learn a gain.

    TRAIN uses the batch's statistics and TEST the stored ones, unless `use_global_stats` says
    otherwise. The parameters are decaying sums of means (channels,), of unbiased variances
    (channels,) and of the weights of both (1,). Forward passes update them, and a solver never
    does.

    Beyond Caffe, a second bottom is a mask as for Mask. Masked positions are left out of the
    statistics, and their output is 0. NVCaffe's `scale_bias`, or either of its fillers, adds a
    learned scale and bias as two more parameters. The first two then hold means, and not sums.
    """

    bottom_count = Count(1, 2)
    settings = ("batch_norm_param",)
    rereads_bottoms = slice(0)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.batch_norm_param
        is_chosen = param.HasField("use_global_stats")
        self._uses_stored = param.use_global_stats if is_chosen else not self.is_training
        channels = self._channels(shapes[0])
        for size in (channels, channels, 1):
            self.add_blob((size,))
        self._freeze()
        if param.scale_bias or param.HasField("scale_filler") or param.HasField("bias_filler"):
            is_given = param.HasField("scale_filler")
            self.add_blob(
                (channels,), param.scale_filler if is_given else pb.FillerParameter(value=1)
            )
            self.add_blob((channels,), param.bias_filler)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        x, channels = bottoms[0], self.blobs[0].size
        if self._channels(x.shape) != channels:
            message = f"the statistics are for {channels} channels, but the bottom has shape"
            raise self.error(f"{message} {x.shape}.")
        part = real_part(self, ops, bottoms, (0, *range(2, x.rank)))
        mean, variance = (
            self._stored(ops, self._sums(x)) if self._uses_stored else self._measured(ops, x, part)
        )
        gain = ops.map(1 / sqrt(variance + self._param.eps))
        plain = part.masked((x - mean) * gain)
        saved = _Saved(part, gain, plain)
        if not self._learned(x):
            return Forward([plain], saved)
        scale, bias = self._learned(x)
        return Forward([part.masked(plain * scale + bias)], saved)

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        (dy,), learned = context.gradients, self._learned(context.tops[0])
        part, gain = context.saved.part, context.saved.gain
        plain = context.saved.plain if learned else context.tops[0]
        dx = part.masked(dy) if self._uses_stored else part.standardised_gradient(ops, plain, dy)
        if not learned:
            return [dx * gain]
        shape = self.blobs[0].shape
        sums = (ops.sum(part.masked(x), part.axes) for x in (dy * plain, dy))
        unlearned = [None] * (len(context.bottoms) + 2)
        return [dx * gain * learned[0], *unlearned, *(ops.reshape(x, shape) for x in sums)]

    @property
    def starts_backward(self) -> bool:
        """Follow Caffe, which decides this from the prototxt before it freezes the statistics."""
        return not self._is_frozen or super().starts_backward

    def affine(self, ops: Program) -> Affine | None:
        if not self._uses_stored or len(self.spec.bottom) > 1:
            return None
        mean, variance = self._stored(ops, [blob.data for blob in self.blobs[:3]])
        scale, bias = [blob.data for blob in self.blobs[3:]] or (Constant(1.0), Constant(0.0))
        gain = scale / sqrt(variance + self._param.eps)
        return Affine(gain, bias - mean * gain)

    def _freeze(self) -> None:
        """Freeze the statistics in the spec, so that sharing by name and saved models see it."""
        entries = self.spec.param
        if any(entry.HasField("lr_mult") and entry.lr_mult for entry in entries[:3]):
            self.warn("lr_mult has no effect, since the statistics are not learned.", "param")
        self._is_frozen = len(entries) >= 3 and not any(entry.lr_mult for entry in entries[:3])
        while len(entries) < len(self.blobs):
            entries.add()
        for entry in entries[:3]:
            entry.lr_mult = entry.decay_mult = 0

    def _channels(self, shape: Shape) -> int:
        return 1 if len(shape) == 1 else shape[self.axis(1, shape)]

    def _sums(self, x: Tensor) -> list[Tensor]:
        return [aligned(blob.data, min(1, x.rank - 1), x.rank) for blob in self.blobs[:3]]

    def _learned(self, x: Tensor) -> list[Tensor]:
        return [aligned(blob.data, min(1, x.rank - 1), x.rank) for blob in self.blobs[3:]]

    def _stored(self, ops: Program, sums: Sequence[Tensor]) -> tuple[Tensor, Expr]:
        means, variances, weight = sums
        if self.blobs[3:]:
            return means, variances
        share = where(equal(weight, 0), 0, 1 / weight)
        return ops.map(means * share), variances * share

    def _measured(self, ops: Program, x: Tensor, part: MaskedAxes) -> tuple[Tensor, Expr]:
        """Return the batch's mean and variance, and add them to the running sums."""
        mean, variance = part.moments(ops, x)
        if x.size:
            count, kept = part.count, self._param.moving_average_fraction
            means, variances, weight = self._sums(x)
            unbiased = variance * (count / maximum(count - 1, 1.0))
            pairs = (means, mean), (variances, unbiased)
            if self.blobs[3:]:
                ops.assign_all(
                    [(old, old + (new - old) / (weight * kept + 1)) for old, new in pairs]
                )
            else:
                ops.assign_all([(old, old * kept + new) for old, new in pairs])
            ops.assign(weight, weight * kept + 1)
        return mean, variance
