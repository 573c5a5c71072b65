from collections.abc import Sequence
from typing import NamedTuple

from ...backends.ir.expr import Expr, tanh
from ...backends.ir.program import Program, StepIndexer
from ...backends.ir.tensor import Tensor
from ..activation.sigmoid import sigmoid
from ..core.layer import BackwardContext, Count, Forward, Gradients, Layer, exactly
from ..core.registry import register
from .base import Recurrent, Unrolled


class _Cell(NamedTuple):
    """One step: the input, forget and output gates, the candidate, and what they act on."""

    i: Expr
    f: Expr
    o: Expr
    g: Expr
    c_before: Expr
    cont: Expr

    @staticmethod
    def of(inputs: Sequence[Expr], c_before: Expr, cont: Expr) -> "_Cell":
        i, f, o, g = inputs
        return _Cell(sigmoid(i), sigmoid(f), sigmoid(o), tanh(g), c_before, cont)

    def outputs(self) -> tuple[Expr, Expr]:
        c = self._c()
        return c, self.o * tanh(c)

    def gradients(self, dc: Expr, dh: Expr) -> list[Expr]:
        """Return the gradients of the four gates' inputs, and then of `c_before`."""
        i, f, o, g, c_before, cont = self
        squashed = tanh(self._c())
        dc = dc + dh * o * (1 - squashed * squashed)
        dc_before = dc * cont * f
        return [
            dc * g * i * (1 - i),
            dc_before * c_before * (1 - f),
            dh * squashed * o * (1 - o),
            dc * i * (1 - g * g),
            dc_before,
        ]

    def _c(self) -> Expr:
        return self.cont * self.f * self.c_before + self.i * self.g


def _gates(rows: Tensor) -> list[Tensor]:
    """Split the last axis into the four gates."""
    units = rows.shape[-1] // 4
    return [rows.narrow(rows.rank - 1, gate * units, units) for gate in range(4)]


@register("LSTM")
class LSTM(Recurrent):
    """Long short-term memory with H = num_output units, over T steps of N streams.

    Bottoms are x (T, N, ...), cont (T, N), which is 0 where a sequence starts and 1 elsewhere, and
    an optional static input (N, ...). The top is h (T, N, H). Parameters are W_x (4H, inputs),
    b (4H), W_static if needed, and W_h (4H, H), with the gates in the order i, f, o, g.

    The state carries over to the next pass. With `expose_hidden`, h and c (1, N, H) come as last
    bottoms and go as last tops instead. No gradient passes through either.

    Beyond Caffe, `hidden_filler` fills W_h in place of `weight_filler`, and `forget_bias` is added
    to the first values of the forget gate's b.
    """

    bottom_count = Count(2, 5)
    top_count = Count(1, 3)
    gate_count = 4
    state_names = ("h", "c")

    def fill(self) -> None:
        bias, forget_bias = self.weights.bias, self.spec.recurrent_param.forget_bias
        is_new = not bias.owner.is_filled
        super().fill()
        if is_new and forget_bias:
            forget = _gates(bias.data)[1]
            self.backend.write(forget, self.backend.read(forget) + forget_bias)

    def step(
        self, ops: Program, at: StepIndexer, saved: Unrolled, hidden_projection: Tensor
    ) -> None:
        gates, h, cont = _gates(at(saved.inputs)), at(saved.hidden[1:]), at(saved.cont)
        (c,), (c_before,) = saved.cells, saved.cells_before
        inputs = [a + cont * b for a, b in zip(gates, _gates(hidden_projection), strict=True)]
        cell = _Cell.of(inputs, c, cont)
        targets = (*gates, at(c_before), c, h)
        values = (cell.i, cell.f, cell.o, cell.g, cell.c_before, *cell.outputs())
        ops.assign_all(list(zip(targets, values, strict=True)))

    def step_back(
        self, ops: Program, at: StepIndexer, saved: Unrolled, dh: Expr, targets: Sequence[Tensor]
    ) -> None:
        (d_input, dc), (c_before,) = targets, saved.cells_before
        i, f, o, g = _gates(at(saved.inputs))
        *d_gates, dc_before = _Cell(i, f, o, g, at(c_before), at(saved.cont)).gradients(dc, dh)
        gradients = (*map(self.gate_gradient, d_gates), dc_before)
        ops.assign_all(list(zip((*_gates(d_input), dc), gradients, strict=True)))

    def gate_gradient(self, value: Expr) -> Expr:
        """Return the gradient to pass back for a gate's input. A subclass may clip it."""
        return value


@register("LSTMUnit")
class LSTMUnit(Layer):
    """One step of an LSTM, without its weights.

    Bottoms are the last c (1, N, H), the inputs of the gates i, f, o and g (1, N, 4H), and
    cont (1, N). Tops are c = cont * f * last c + i * g and h = o * tanh(c), where g has gone
    through tanh and the other gates through a sigmoid.
    """

    bottom_count = exactly(3)
    top_count = exactly(2)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Cell]:
        c, inputs, cont = bottoms
        streams, units = c.shape[1:] if c.rank == 3 else (0, 0)
        shapes = [bottom.shape for bottom in bottoms]
        if shapes != [(1, streams, units), (1, streams, 4 * units), (1, streams)]:
            raise self.error(f"expected bottoms of (1, N, H), (1, N, 4H) and (1, N), not {shapes}.")
        cell = _Cell.of(_gates(inputs), c, cont[:, :, None])
        tops = Tensor.dense(c.shape), Tensor.dense(c.shape)
        ops.assign_all(list(zip(tops, cell.outputs(), strict=True)))
        return Forward(tops, cell)

    def backward(self, ops: Program, context: BackwardContext[_Cell]) -> Gradients:
        dc, d_inputs = (Tensor.dense(bottom.shape) for bottom in context.bottoms[:2])
        gradients = context.saved.gradients(*context.gradients)
        ops.assign_all(list(zip((*_gates(d_inputs), dc), gradients, strict=True)))
        return [dc, d_inputs]
