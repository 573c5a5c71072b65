from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ....backends.ir.expr import Expr, Shape, equal, maximum, minimum, to_real, zeros
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.blob import Blob
from ...core.layer import BackwardContext, Count, Forward, Gradients, exactly
from ...core.registry import register
from ...recurrent.base import Unrolled, Weights
from ...recurrent.lstm import LSTM
from .continuation_indicator import one_sequence_each

_BLOCK = "lstm_param"


@register("Lstm")
class Lstm(LSTM):
    """The LSTM of CTPN, caffe_ocr and caffe-lstm, with H = num_output units.

    The bottom is x (T, N, ...) and the top is h (T, N, H). As in caffe-lstm, x may instead be
    (T * N, ...) with N = `batch_size`, and h is then (T * N, H). That is so if `batch_size` is set,
    if x has fewer than three axes, or if only that reading fits the second bottom.

    Each pass starts from a state of zeros, unless a second bottom gives a flag for each step and
    stream, which is 0 where a sequence starts. Parameters are W_x (4H, inputs), W_h (4H, H) and
    b (4H), with the gates in the order i, f, o, g. `clipping_threshold` bounds each element of the
    gradient of the gates' inputs.
    """

    bottom_count = Count(1, 2)
    top_count = exactly(1)
    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param, x = self.spec.lstm_param, shapes[0]
        self._units = param.num_output
        if self._units == 0:
            raise self.error(f"set num_output in {_BLOCK}.", _BLOCK)
        if param.HasField("batch_size") and param.batch_size == 0:
            raise self.error("batch_size must be at least 1.", _BLOCK, "batch_size")
        has_flag_for_each_row = len(shapes) == 2 and prod(shapes[1]) != prod(x[:2])
        self.is_flat = param.HasField("batch_size") or len(x) < 3 or has_flag_for_each_row
        _, streams, inputs = self._sequence_shape(x)
        width = self.gate_count * self._units
        self.add_blob((width, inputs), param.weight_filler)
        self.add_blob((width, self._units), param.weight_filler)
        self.add_blob((width,), param.bias_filler)
        if len(shapes) == 2:
            self.state = [Blob((1, streams, self._units)) for _ in self.state_names]

    @property
    def weights(self) -> Weights:
        input_weights, hidden_weights, bias = self.blobs
        return Weights(input_weights, bias, hidden_weights)

    def resize_state(self, shapes: Sequence[Shape]) -> None:
        for blob in self.state:
            blob.reshape((1, self._sequence_shape(shapes[0])[1], self._units))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Unrolled]:
        steps, streams, inputs = self._sequence_shape(bottoms[0].shape)
        x = ops.reshape(bottoms[0], (steps, streams, inputs))
        initial: Sequence[Tensor] = []
        if len(bottoms) == 1:
            cont = one_sequence_each(steps, streams)
            initial = [ops.copy(zeros((1, streams, self._units)))] * len(self.state_names)
        elif bottoms[1].size == steps * streams:
            cont = to_real(~equal(ops.reshape(bottoms[1], (steps, streams)), 0))
        else:
            raise self.error(
                f"expected a flag for each of {steps} steps of {streams} streams, "
                f"but the second bottom has shape {bottoms[1].shape}."
            )
        unrolled = self.unroll(ops, x, ops.map(cont), None, initial)
        h = unrolled.hidden[1:]
        top = ops.reshape(h, (steps * streams, self._units)) if self.is_flat else h
        return Forward([top], unrolled)

    def backward(self, ops: Program, context: BackwardContext[Unrolled]) -> Gradients:
        x, saved = context.bottoms[0], context.saved
        dh = ops.reshape(context.gradients[0], saved.hidden[1:].shape)
        as_lstm = replace(context, bottoms=[x, saved.cont], gradients=[dh])
        dx, _, d_input_weights, d_bias, d_hidden_weights = super().backward(ops, as_lstm)
        d_flags = [None] * (len(context.bottoms) - 1)
        return [dx, *d_flags, d_input_weights, d_hidden_weights, d_bias]

    def gate_gradient(self, value: Expr) -> Expr:
        bound = self.spec.lstm_param.clipping_threshold
        return minimum(maximum(value, -bound), bound) if bound > 0 else value

    def _sequence_shape(self, x: Shape) -> Shape:
        """Return the steps, the streams, and the inputs of one stream at one step."""
        if len(x) < (1 if self.is_flat else 3):
            raise self.error(f"a bottom of shape {x} has too few axes.")
        if not self.is_flat:
            return (x[0], x[1], prod(x[2:]))
        streams = self.spec.lstm_param.batch_size or 1
        if x[0] % streams:
            message = f"{x[0]} rows do not divide into steps of batch_size {streams}."
            raise self.error(message, _BLOCK, "batch_size")
        return (x[0] // streams, streams, prod(x[1:]))
