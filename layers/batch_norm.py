from collections.abc import Sequence

from ..backends.expr import Expr, Shape, equal, maximum, sqrt, where
from ..backends.program import Program
from ..backends.tensor import Tensor
from .broadcasts import aligned
from .layer import Count, Flow, Gradients, Layer
from .mask import real_part
from .registry import register


@register("BatchNorm")
class BatchNorm(Layer):
    """(x - mean) / sqrt(variance + `eps`) for each channel. Follow it with Scale to learn a gain.

    TRAIN uses the batch's statistics and TEST the stored ones, unless `use_global_stats` says
    otherwise. The parameters are decaying sums of means (channels,), of unbiased variances
    (channels,) and of the weights of both (1,). Forward passes move them; a solver never does.

    Beyond Caffe, a second bottom is a mask as for Mask. What it hides is left out of the
    statistics, and comes out as 0.
    """

    bottom_count = Count(1, 2)
    settings = ("batch_norm_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.batch_norm_param
        is_chosen = param.HasField("use_global_stats")
        self._uses_stored = param.use_global_stats if is_chosen else not self.is_training
        channels = self._channels(shapes[0])
        for size in (channels, channels, 1):
            self.add_blob((size,))
        self._freeze()

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        x, channels = bottoms[0], self.blobs[0].size
        if self._channels(x.shape) != channels:
            message = f"the statistics are for {channels} channels, but the bottom has shape"
            raise self.error(f"{message} {x.shape}.")
        self._part = real_part(self, ops, bottoms, (0, *range(2, x.rank)))
        centre, spread = self._stored(ops, x) if self._uses_stored else self._measured(ops, x)
        self._gain = ops.map(1 / sqrt(spread + self._param.eps))
        return [self._part.only((x - centre) * self._gain)]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        (y,), (dy,) = flow.tops, flow.gradients
        if self._uses_stored:
            return [self._part.only(dy * self._gain)]
        return [self._part.standardised_gradient(ops, y, dy) * self._gain]

    def _freeze(self) -> None:
        """In the spec, so that sharing by name sees it, and so does Caffe in a saved model."""
        entries = self.spec.param
        if any(entry.HasField("lr_mult") and entry.lr_mult for entry in entries):
            self.warn("lr_mult has no effect, since the statistics are not learned.", "param")
        while len(entries) < len(self.blobs):
            entries.add()
        for entry in entries:
            entry.lr_mult = entry.decay_mult = 0

    def _channels(self, shape: Shape) -> int:
        return 1 if len(shape) == 1 else shape[self.axis(1, shape)]

    def _sums(self, x: Tensor) -> list[Tensor]:
        return [aligned(blob.data, min(1, x.rank - 1), x.rank) for blob in self.blobs]

    def _stored(self, ops: Program, x: Tensor) -> tuple[Tensor, Expr]:
        means, variances, weight = self._sums(x)
        share = where(equal(weight, 0), 0, 1 / weight)
        return ops.map(means * share), variances * share

    def _measured(self, ops: Program, x: Tensor) -> tuple[Tensor, Expr]:
        """The batch's mean and variance, which also join the sums."""
        centre = self._part.mean(ops, x)
        spread = self._part.variance(ops, x - centre)
        if x.size:
            count, kept = self._part.count, self._param.moving_average_fraction
            means, variances, weight = self._sums(x)
            unbiased = spread * (count / maximum(count - 1, 1.0))
            ops.assign_all(
                [(means, means * kept + centre), (variances, variances * kept + unbiased)]
            )
            ops.assign(weight, weight * kept + 1)
        return centre, spread
