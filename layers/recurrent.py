"""What LSTM and RNN share: their bottoms, their state, and all work that spans the steps."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar

from ..backends.expr import Expr, Shape
from ..backends.program import Program, Turn
from ..backends.tensor import Tensor
from .blob import Blob
from .layer import Flow, Gradients, Layer

_BLOCK = "recurrent_param"
_GAP = 16


class Recurrent(Layer):
    """A subclass gives one step. Its input is W_x x + b + W_static x_static + cont * W_h h."""

    settings = (_BLOCK,)
    gate_count: ClassVar[int]
    state_names: ClassVar[tuple[str, ...]]  # "h" comes first

    def begin(self, ops: Program, steps: int, initial: Sequence[Tensor]) -> Sequence[Tensor]:
        """Given the state beyond h before the first step, returns where it is after the last."""
        return []

    def step(self, ops: Program, at: Turn, given: Tensor, recalled: Tensor, h: Tensor) -> None:
        """Stores `h` of one step, from the two parts of its input. `recalled` still lacks cont.

        It may overwrite `given` with what the backward pass needs.
        """
        raise NotImplementedError

    def step_back(self, ops: Program, at: Turn, dh: Expr, d_input: Tensor) -> None:
        """Stores the gradient of the input of one step. The last step comes first."""
        raise NotImplementedError

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.recurrent_param
        self._units = param.num_output
        if self._units == 0:
            raise self.error(f"set num_output in {_BLOCK}.", _BLOCK)
        if param.debug_info:
            self.warn("debug_info has no effect.", _BLOCK, "debug_info")
        exposed = self.state_names if param.expose_hidden else ()
        if len(shapes) - len(exposed) not in (2, 3) or len(self.spec.top) != 1 + len(exposed):
            also = "".join(f", {name}" for name in exposed)
            raise self.error(
                f"with expose_hidden: {str(param.expose_hidden).lower()}, its bottoms are x, cont, "
                f"an optional static input{also}, and its tops are the output{also}."
            )
        self._has_static = len(shapes) - len(exposed) == 3
        self._check_shapes(shapes)
        width = self.gate_count * self._units
        self.add_blob((width, prod(shapes[0][2:])), param.weight_filler)
        self.add_blob((width,), param.bias_filler)
        if self._has_static:
            self.add_blob((width, prod(shapes[2][1:])), param.weight_filler)
        is_own = param.HasField("hidden_filler")
        self.add_blob((width, self._units), param.hidden_filler if is_own else param.weight_filler)
        if not exposed:
            self.state = [Blob((1, shapes[0][1], self._units)) for _ in self.state_names]

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        self._check_shapes([bottom.shape for bottom in bottoms])
        steps, streams = bottoms[0].shape[:2]
        self._cont = bottoms[1][:, :, None]
        self._inputs = self._project(ops, bottoms)
        for blob in self.state:
            blob.reshape((1, streams, self._units))
        initial = [blob.data for blob in self.state] or bottoms[2 + self._has_static :]

        # Backward reads copies of the initial state, since this pass overwrites the state itself.
        self._hidden = hidden = Tensor.dense((steps + 1, streams, self._units))
        ops.assign(hidden[:1], initial[0])
        others = self.begin(ops, steps, [each[0] for each in initial[1:]])
        weights = self._turned(ops, self.blobs[2 + self._has_static])
        with ops.loop(steps) as at:
            recalled = ops.matmul(at(hidden[:-1]), weights)
            self.step(ops, at, at(self._inputs), recalled, at(hidden[1:]))
        final = [hidden[steps:], *(each[None] for each in others)]
        for blob, value in zip(self.state, final, strict=False):
            ops.assign(blob.data, value)
        return [hidden[1:], *(map(ops.copy, final) if self._param.expose_hidden else ())]

    def backward(self, ops: Program, flow: Flow) -> Gradients:
        (x, cont), dy = flow.bottoms[:2], flow.gradients[0]
        weights = self.blobs[2 + self._has_static].data
        # One more row, of zeros, stands for the step after the last.
        steps, streams, width = self._inputs.shape
        d_all = _staggered((steps + 1, streams, width))
        cont_all, d_inputs = Tensor.dense((steps + 1, streams, 1)), d_all[:-1]
        ops.assign(cont_all[:-1], self._cont)
        for last in (d_all[steps], cont_all[steps]):
            ops.assign(last, 0)
        with ops.loop(steps, backwards=True) as at:
            dh = at(dy) + at(cont_all[1:]) * ops.matmul(at(d_all[1:]), weights)
            self.step_back(ops, at, dh, at(d_inputs))

        rows = ops.reshape(d_inputs, (cont.size, weights.shape[0]))
        d_bottoms: list[Expr | None] = [None] * len(flow.bottoms)
        d_bottoms[0] = ops.reshape(ops.matmul(rows, self.blobs[0].data), x.shape)
        d_blobs = [ops.matmul(rows.transpose(), self._x), ops.sum(rows, 0)[0]]
        if self._has_static:
            sums = ops.sum(d_inputs, 0)[0]
            d_bottoms[2] = ops.reshape(ops.matmul(sums, self.blobs[2].data), flow.bottoms[2].shape)
            d_blobs.append(ops.matmul(sums.transpose(), self._static))
        recalled = ops.reshape(self._hidden[:-1] * self._cont, (cont.size, self._units))
        return [*d_bottoms, *d_blobs, ops.matmul(rows.transpose(), recalled)]

    def _project(self, ops: Program, bottoms: Sequence[Tensor]) -> Tensor:
        """What each step gets apart from h, as (steps, streams, gates)."""
        self._x = self._rows(ops, bottoms[0], 2, self.blobs[0])
        sums: Expr = ops.matmul(self._x, self._turned(ops, self.blobs[0])) + self.blobs[1].data
        sums = ops.reshape(sums, (*bottoms[0].shape[:2], self.blobs[1].size))
        if self._has_static:
            self._static = self._rows(ops, bottoms[2], 1, self.blobs[2])
            sums = sums + ops.matmul(self._static, self.blobs[2].data.transpose())
        return ops.map(sums)

    def _rows(self, ops: Program, x: Tensor, axis: int, weights: Blob) -> Tensor:
        if (inputs := prod(x.shape[axis:])) != weights.shape[1]:
            raise self.error(
                f"the weights take {weights.shape[1]} inputs, "
                f"but a bottom of shape {x.shape} gives {inputs}."
            )
        return ops.reshape(x, (prod(x.shape[:axis]), inputs))

    def _turned(self, ops: Program, weights: Blob) -> Tensor:
        """The transpose. A copy that lies as products read it pays unless there is one step."""
        turned = weights.data.transpose()
        if self._cont.shape[0] == 1:
            return turned
        copy = _staggered(turned.shape)
        ops.assign(copy, turned)
        return copy

    def _check_shapes(self, shapes: Sequence[Shape]) -> None:
        x, cont = shapes[:2]
        if len(x) < 2 or cont != x[:2]:
            raise self.error(
                f"expected x of (steps, streams, ...) and cont of (steps, streams), "
                f"but their shapes are {x} and {cont}."
            )
        if self._has_static and shapes[2][:1] != x[1:2]:
            raise self.error(
                f"the static input needs a row for each of the {x[1]} streams, "
                f"but has shape {shapes[2]}."
            )
        for name, shape in zip(self.state_names, shapes[2 + self._has_static :], strict=False):
            if shape != (expected := (1, x[1], self._units)):
                raise self.error(f"the initial {name} must have shape {expected}, not {shape}.")


def _staggered(shape: Shape) -> Tensor:
    """A new tensor with a gap after each row.

    Widths are often powers of two, and rows that far apart evict each other from a cache.
    """
    return Tensor.dense((*shape[:-1], shape[-1] + _GAP)).narrow(len(shape) - 1, 0, shape[-1])
