from collections.abc import Sequence
from dataclasses import replace

from ...backends.ir.expr import Expr, Shape, tanh
from ...backends.ir.program import Program, StepIndexer
from ...backends.ir.tensor import Tensor
from ..core.layer import BackwardContext, Count, Forward, Gradients
from ..core.registry import register
from .base import Recurrent, Unrolled


@register("RNN")
class RNN(Recurrent):
    """h = tanh(W_x x + b + W_h cont h), with H = num_output units. The top is tanh(W_o h + b_o).

    Bottoms, top and state are as for LSTM, with no c. Parameters are W_x (H, inputs), b (H),
    W_static if needed, W_h (H, H), W_o (H, H) and b_o (H).
    """

    bottom_count = Count(2, 4)
    top_count = Count(1, 2)
    gate_count = 1
    state_names = ("h",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        super().setup(shapes)
        if self._param.forget_bias:
            self.warn("forget_bias has no effect on an RNN.", "recurrent_param", "forget_bias")
        self.add_blob((self._units, self._units), self._param.weight_filler)
        self.add_blob((self._units,), self._param.bias_filler)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Unrolled]:
        unrolled = super().forward(ops, bottoms)
        (h, *final), (weights, bias) = unrolled.tops, self.blobs[-2:]
        rows = self._hidden_rows(ops, unrolled.saved)
        y = tanh(ops.matmul(rows, self._transposed(ops, weights, h.shape[0])) + bias.data)
        return Forward([ops.reshape(y, h.shape), *final], unrolled.saved)

    def backward(self, ops: Program, context: BackwardContext[Unrolled]) -> Gradients:
        y, dy, h = context.tops[0], context.gradients[0], self._hidden_rows(ops, context.saved)
        rows = ops.reshape(dy * (1 - y * y), h.shape)
        dh = ops.reshape(ops.matmul(rows, self.blobs[-2].data), y.shape)
        gradients = super().backward(ops, replace(context, gradients=[dh]))
        return [*gradients, ops.matmul(rows.transpose(), h), ops.sum(rows, 0)[0]]

    def step(
        self, ops: Program, at: StepIndexer, saved: Unrolled, hidden_projection: Tensor
    ) -> None:
        input_projection, h = at(saved.inputs), at(saved.hidden[1:])
        ops.assign(h, tanh(input_projection + at(saved.cont) * hidden_projection))

    def step_back(
        self, ops: Program, at: StepIndexer, saved: Unrolled, dh: Expr, targets: Sequence[Tensor]
    ) -> None:
        (d_input,), h = targets, at(saved.hidden[1:])
        ops.assign(d_input, dh * (1 - h * h))

    def _hidden_rows(self, ops: Program, saved: Unrolled) -> Tensor:
        """Return a view of h with a row for each step and stream."""
        return ops.reshape(saved.hidden[1:], (saved.cont.size, self._units))
