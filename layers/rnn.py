from collections.abc import Sequence

from ..backends.expr import Expr, Shape, tanh
from ..backends.program import Program, Turn
from ..backends.tensor import Tensor
from .layer import Count, Flow, Gradients
from .recurrent import Recurrent
from .registry import register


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

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        _, *final = super().forward(ops, bottoms)
        h, (weights, bias) = self._hidden[1:], self.blobs[-2:]
        self._h = ops.reshape(h, (self._cont.size, self._units))
        y = tanh(ops.matmul(self._h, self._turned(ops, weights)) + bias.data)
        return [ops.reshape(y, h.shape), *final]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        y, dy = flow.tops[0], flow.gradients[0]
        rows = ops.reshape(dy * (1 - y * y), self._h.shape)
        dh = ops.reshape(ops.matmul(rows, self.blobs[-2].data), y.shape)
        gradients = super().backward(ops, Flow(flow.bottoms, flow.tops, [dh]))
        return [*gradients, ops.matmul(rows.transpose(), self._h), ops.sum(rows, 0)[0]]

    def step(self, ops: Program, at: Turn, given: Tensor, recalled: Tensor, h: Tensor) -> None:
        ops.assign(h, tanh(given + at(self._cont) * recalled))

    def step_back(self, ops: Program, at: Turn, dh: Expr, d_input: Tensor) -> None:
        h = at(self._hidden[1:])
        ops.assign(d_input, dh * (1 - h * h))
