from collections.abc import Sequence
from typing import NamedTuple

from ....backends.ir.expr import Expr, Shape, equal, maximum, sqrt, where
from ....backends.ir.geometry import ConvGeometry, Window
from ....backends.ir.program import Program
from ....backends.ir.random import uniform
from ....backends.ir.tensor import Tensor, channels_last
from ....protos import caffe_pb2 as pb
from ...core.blob import Blob
from ...core.layer import BackwardContext, Forward, Gradients, Layer
from ...core.registry import register
from ...normalization.moments import MaskedAxes

EPSILON = 1e-5
_BLOCK = "denseblock_param"
_AXES = (0, 2, 3)
_MAX_TRANSITIONS = 1000
_BOTTLENECK_WIDTH = 4  # in growth rates
_FIXED_SETTINGS = (
    "pad_h",
    "pad_w",
    "conv_verticalStride",
    "conv_horizentalStride",
    "filter_H",
    "filter_W",
)


class Unit(NamedTuple):
    """The parameters of a batch normalisation, and of the convolution after its ReLU."""

    filters: Blob
    scale: Blob
    bias: Blob
    mean: Blob
    variance: Blob


class _Input(NamedTuple):
    """The input of a unit. In TRAIN it is standardised already, and in TEST it has no moments."""

    values: Tensor
    moments: Sequence[Tensor] = ()  # the batch's mean and variance

    def channels(self, start: int, stop: int) -> "_Input":
        return _Input(self.values[:, start:stop], [x[:, start:stop] for x in self.moments])


class _Applied(NamedTuple):
    """What the backward pass of a unit needs."""

    source: _Input
    plain: Expr  # the input of the learned scale
    slope: Expr  # of the ReLU's input, with respect to the source
    active: Tensor  # the output of the ReLU
    filters: Tensor
    geometry: ConvGeometry


class _Saved(NamedTuple):
    features: _Input
    applied: Sequence[Sequence[_Applied]]  # for each unit of each transition
    dropout: Tensor | None  # a factor for each element of the top


@register("DenseBlock")
class DenseBlock(Layer):
    """A block of DenseNet, as in caffe_ocr. Each of K = `numTransition` steps adds channels.

    A step is batch normalisation, a ReLU and a 3 x 3 convolution of all channels so far, and
    appends G = `growthRate` channels. `use_BC` puts the same with a 1 x 1 convolution to 4G
    channels before it, and `use_dropout` puts dropout after it. Filters are flipped, unlike those
    of Convolution. `initChannel` is not read: the bottom (N, C, H, W) gives it.

    Parameters are K each of filters, scales, biases, means and variances. With `use_BC`, K each of
    1 x 1 filters follow, and of the scales, biases, means and variances of their outputs. The last
    is a divisor of the statistics, unless it is 0. Training leaves it at 0, and moves the
    statistics towards the batch's by `moving_average_fraction`, as the fork does on a GPU.
    """

    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.denseblock_param
        self._check_settings()
        self._channels = self._check_bottom(shapes[0])
        growth, count = param.growthRate, param.numTransition
        self._edges = [0, *(self._channels + growth * step for step in range(count + 1))]
        inputs, middle = self._edges[1:-1], _BOTTLENECK_WIDTH * growth
        if param.use_BC:
            wide = self._add_filters([(growth, middle, 3, 3)] * count)
            first_norms = self._add_norms(inputs)
            narrow = self._add_filters([(middle, channels, 1, 1) for channels in inputs])
            stages = [[narrow, *first_norms], [wide, *self._add_norms([middle] * count)]]
        else:
            filters = self._add_filters([(growth, channels, 3, 3) for channels in inputs])
            stages = [[filters, *self._add_norms(inputs)]]
        self.transitions = [
            [Unit(*(blobs[step] for blobs in stage)) for stage in stages] for step in range(count)
        ]
        self._divisor = self.add_blob((1,))
        self._freeze_statistics()

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        (x,), edges = bottoms, self._edges
        if self._check_bottom(x.shape) != self._channels:
            message = f"it was made for {self._channels} channels, but the bottom has shape"
            raise self.error(f"{message} {x.shape}.")
        shape = self.checked_shape((x.shape[0], edges[-1], *x.shape[2:]))
        top = Tensor.dense(shape, order=channels_last(4))
        features, dropout = self._new_input(top), self._dropout(ops, top)
        ops.assign(top[:, : edges[1]], x)
        applied = []
        for step, units in enumerate(self.transitions):
            # Every later step sees the same statistics of a channel, so they are measured once.
            start, stop, end = edges[step : step + 3]
            self._standardise(ops, top[:, start:stop], features.channels(start, stop))
            y, first = self._apply(ops, units[0], features.channels(0, stop))
            applied.append([first])
            for unit in units[1:]:
                middle = self._new_input(y)
                self._standardise(ops, y, middle)
                y, second = self._apply(ops, unit, middle)
                applied[-1].append(second)
            ops.assign(top[:, stop:end], y if dropout is None else y * dropout[:, stop:end])
        if self.is_training and x.size:
            ops.assign(self._divisor.data, 0)
        return Forward([top], _Saved(features, applied, dropout))

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        (d_top,), (features, applied, dropout), edges = (
            context.gradients,
            context.saved,
            self._edges,
        )
        d_features = Tensor.dense(d_top.shape, order=channels_last(4))
        ops.assign(d_features, 0)
        d_blobs: dict[Blob, Expr] = {}

        def gradient_of(start: int, stop: int) -> Expr:
            """Return the gradient of channels of the top whose readers have all been passed."""
            source = features.channels(start, stop)
            return d_top[:, start:stop] + _unstandardise(ops, source, d_features[:, start:stop])

        for step in reversed(range(len(self.transitions))):
            stop, end = edges[step + 1 : step + 3]
            dy = gradient_of(stop, end) if end < edges[-1] else d_top[:, stop:end]
            if dropout is not None:
                dy = dy * dropout[:, stop:end]
            first, *others = zip(self.transitions[step], applied[step], strict=True)
            for unit, record in others:
                d_source = ops.map(_unit_gradients(ops, unit, record, dy, d_blobs))
                dy = _unstandardise(ops, record.source, d_source)
            so_far = d_features[:, :stop]
            ops.assign(so_far, so_far + _unit_gradients(ops, *first, dy, d_blobs))
        return [gradient_of(0, edges[1]), *(d_blobs.get(blob) for blob in self.blobs)]

    def _new_input(self, x: Tensor) -> _Input:
        """Make the tensors that `_standardise` fills from `x`."""
        if not self.is_training:
            return _Input(x)
        moments = [Tensor.dense((1, x.shape[1], 1, 1)) for _ in range(2)]
        return _Input(Tensor.dense(x.shape, order=channels_last(4)), moments)

    def _standardise(self, ops: Program, x: Tensor, target: _Input) -> None:
        if not self.is_training:
            return
        part = MaskedAxes.of(ops, x.shape, _AXES)
        mean, variance = part.moments(ops, x)
        ops.assign_all(list(zip(target.moments, (mean, variance), strict=True)))
        ops.assign(target.values, (x - mean) * _gain(ops, variance))

    def _apply(self, ops: Program, unit: Unit, source: _Input) -> tuple[Tensor, _Applied]:
        x, divisor = source.values, self._divisor.data
        share = where(equal(divisor, 0), 1, 1 / divisor)
        mean, variance = unit.mean.data * share, unit.variance.data * share
        plain: Expr = x
        slope: Expr = unit.scale.data
        if not self.is_training:
            gain = _gain(ops, variance)
            plain, slope = (x - ops.map(mean)) * gain, slope * gain
        elif x.size:
            count, fraction = x.size // x.shape[1], self._param.moving_average_fraction
            unbiased = source.moments[1] * count / maximum(count - 1, 1.0)
            moves = (unit.mean, mean, source.moments[0]), (unit.variance, variance, unbiased)
            ops.assign_all([(blob.data, old + (new - old) * fraction) for blob, old, new in moves])
        active = ops.channels_last(maximum(plain * unit.scale.data + unit.bias.data, 0))
        filters = ops.copy(_flipped(unit.filters.data))
        size, kernel = x.shape[2:], filters.shape[2:]
        geometry = ConvGeometry(Window(size, size, kernel, (1, 1), (kernel[0] // 2,) * 2, (1, 1)))
        applied = _Applied(source, plain, slope, active, filters, geometry)
        return ops.convolve(active, filters, geometry), applied

    def _dropout(self, ops: Program, top: Tensor) -> Tensor | None:
        if not self.is_training or not self._param.use_dropout:
            return None
        ratio = self._param.dropout_amount
        survives = uniform(self.random_key, top.shape) >= ratio
        return ops.like(where(survives, 1 / (1 - ratio), 0), top)

    def _add_filters(self, shapes: Sequence[Shape]) -> list[Blob]:
        return [self.add_blob(shape, self._param.Filter_Filler) for shape in shapes]

    def _add_norms(self, widths: Sequence[int]) -> list[list[Blob]]:
        """Add all the scales, then all the biases, the means and the variances."""
        param = self._param
        fillers = param.BN_Scaler_Filler, param.BN_Bias_Filler, None, pb.FillerParameter(value=1)
        return [[self.add_blob((1, width, 1, 1), each) for width in widths] for each in fillers]

    def _freeze_statistics(self) -> None:
        units = [unit for units in self.transitions for unit in units]
        frozen = {self._divisor, *(blob for unit in units for blob in (unit.mean, unit.variance))}
        entries = self.spec.param
        while len(entries) < len(self.blobs):
            entries.add()
        for blob, entry in zip(self.blobs, entries, strict=False):
            if blob in frozen:
                entry.lr_mult = entry.decay_mult = 0

    def _check_settings(self) -> None:
        param = self._param
        if not 1 <= param.numTransition <= _MAX_TRANSITIONS:
            message = f"numTransition must be from 1 to {_MAX_TRANSITIONS}."
            raise self.error(message, _BLOCK, "numTransition")
        if param.growthRate < 1:
            raise self.error("growthRate must be at least 1.", _BLOCK, "growthRate")
        if param.use_dropout and not 0 <= param.dropout_amount < 1:
            message = "dropout_amount must be at least 0 and below 1."
            raise self.error(message, _BLOCK, "dropout_amount")
        for name in _FIXED_SETTINGS:
            if getattr(param, name) != getattr(pb.DenseBlockParameter(), name):
                message = f"{name} has no effect, as in caffe_ocr. Filters are always 3 x 3."
                self.warn(message, _BLOCK, name)

    def _check_bottom(self, shape: Shape) -> int:
        """Check the bottom's shape, and return its channels."""
        if len(shape) != 4 or not all(shape[1:]):
            raise self.error(f"expected a bottom of (N, C, H, W), but its shape is {shape}.")
        return shape[1]


def _gain(ops: Program, variance: Expr) -> Tensor:
    return ops.map(1 / sqrt(variance + EPSILON))


def _flipped(filters: Tensor) -> Tensor:
    return filters[:, :, ::-1, ::-1]


def _unit_gradients(
    ops: Program, unit: Unit, applied: _Applied, dy: Expr, d_blobs: dict[Blob, Expr]
) -> Expr:
    """Return the gradient of the unit's source, and add its parameters' to `d_blobs`."""
    d_active, d_filters = ops.convolve_gradients(
        applied.active, applied.filters, dy, applied.geometry
    )
    d_scaled = where(applied.active > 0, d_active, 0)
    d_blobs[unit.filters] = _flipped(d_filters)
    d_blobs[unit.scale] = ops.sum(d_scaled * applied.plain, _AXES)
    d_blobs[unit.bias] = ops.sum(d_scaled, _AXES)
    return d_scaled * applied.slope


def _unstandardise(ops: Program, source: _Input, d_source: Tensor) -> Expr:
    """Return the gradient of what `source` was made from."""
    if not source.moments:
        return d_source
    part = MaskedAxes.of(ops, d_source.shape, _AXES)
    return part.standardised_gradient(ops, source.values, d_source) * _gain(ops, source.moments[1])
