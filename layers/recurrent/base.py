"""What LSTM and RNN share: their bottoms, their state, and all work that spans the steps."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar, NamedTuple

from ...backends.ir.expr import Expr, Shape, zeros
from ...backends.ir.program import Program, StepIndexer
from ...backends.ir.tensor import Tensor, dense_strides
from ..core.blob import Blob
from ..core.layer import BackwardContext, Forward, Gradients, Layer

_BLOCK = "recurrent_param"
_GAP = 16


class Unrolled(NamedTuple):
    """The tensors of one forward pass, which its steps and its backward pass use."""

    x: Tensor  # as a matrix, with a row for each step and stream
    static: Tensor | None  # as a matrix, with a row for each stream
    cont: Tensor  # (steps, streams, 1)
    inputs: Tensor  # (steps, streams, gates): the input of each step, apart from h
    hidden: Tensor  # (steps + 1, streams, units): the initial h, and then that of each step
    cells: Sequence[Tensor]  # the states other than h, which each step overwrites
    cells_before: Sequence[Tensor]  # their values before each step

    @property
    def final(self) -> list[Tensor]:
        """Return the state after the last step."""
        return [self.hidden[-1:], *(cell[None] for cell in self.cells)]


class Weights(NamedTuple):
    """The parameters that every step uses."""

    input: Blob
    bias: Blob
    hidden: Blob
    static: Blob | None = None


class Recurrent(Layer):
    """A subclass defines one step. Its input is W_x x + b + W_static x_static + cont * W_h h."""

    settings: ClassVar[tuple[str, ...]] = (_BLOCK,)
    gate_count: ClassVar[int]
    state_names: ClassVar[tuple[str, ...]]  # "h" comes first

    def step(
        self, ops: Program, at: StepIndexer, saved: Unrolled, hidden_projection: Tensor
    ) -> None:
        """Store the state after one step. `hidden_projection` is W_h h, not yet times cont.

        It may overwrite its row of `saved.inputs` with what the backward pass needs.
        """
        raise NotImplementedError

    def step_back(
        self, ops: Program, at: StepIndexer, saved: Unrolled, dh: Expr, targets: Sequence[Tensor]
    ) -> None:
        """Store in `targets` the gradient of one step's input, and then those of the cells.

        The last step comes first, and a cell's target holds what the step after this one stored.
        """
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
        # The index of W_h among the parameters, and of the initial h among the bottoms.
        self._hidden_index = 3 if self._has_static else 2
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

    @property
    def weights(self) -> Weights:
        first, bias, *others = self.blobs
        if self._has_static:
            return Weights(first, bias, others[1], static=others[0])
        return Weights(first, bias, others[0])

    def resize_state(self, shapes: Sequence[Shape]) -> None:
        self._check_shapes(shapes)
        for blob in self.state:
            blob.reshape((1, shapes[0][1], self._units))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Unrolled]:
        self._check_shapes([bottom.shape for bottom in bottoms])
        x, cont, *initial = bottoms
        static = initial.pop(0) if self._has_static else None
        saved = self.unroll(ops, x, cont, static, initial)
        exposed = [ops.copy(value) for value in saved.final] if self._param.expose_hidden else []
        return Forward([saved.hidden[1:], *exposed], saved)

    def unroll(
        self,
        ops: Program,
        x: Tensor,
        cont: Tensor,
        static: Tensor | None,
        initial: Sequence[Tensor],
    ) -> Unrolled:
        """Record all steps, starting from the layer's own state if it has one, else `initial`."""
        steps, streams = cont.shape
        x, static, inputs = self._project(ops, x, static)
        state = self._state_for(streams)
        initial = state or initial
        # Backward reads copies of the initial state, since this pass overwrites the state itself.
        hidden = Tensor.dense((steps + 1, streams, self._units))
        ops.assign(hidden[:1], initial[0])
        cells = [ops.copy(each[0]) for each in initial[1:]]
        cells_before = [Tensor.dense((steps, *cell.shape)) for cell in cells]
        saved = Unrolled(x, static, cont[:, :, None], inputs, hidden, cells, cells_before)
        weights = self._transposed(ops, self.weights.hidden, steps)
        with ops.loop(steps) as at:
            hidden_projection = ops.matmul(at(hidden[:-1]), weights)
            self.step(ops, at, saved, hidden_projection)
        for target, value in zip(state, saved.final, strict=False):
            ops.assign(target, value)
        return saved

    def backward(self, ops: Program, context: BackwardContext[Unrolled]) -> Gradients:
        (x, cont), dy, saved = context.bottoms[:2], context.gradients[0], context.saved
        d_cells = [ops.copy(zeros(cell.shape)) for cell in saved.cells]
        weights = self.weights.hidden.data
        # One more row, of zeros, stands for the step after the last.
        steps, streams, width = saved.inputs.shape
        d_all = _staggered((steps + 1, streams, width))
        cont_all, d_inputs = Tensor.dense((steps + 1, streams, 1)), d_all[:-1]
        ops.assign(cont_all[:-1], saved.cont)
        for last in (d_all[steps], cont_all[steps]):
            ops.assign(last, 0)
        with ops.loop(steps, backwards=True) as at:
            dh = at(dy) + at(cont_all[1:]) * ops.matmul(at(d_all[1:]), weights)
            self.step_back(ops, at, saved, dh, [at(d_inputs), *d_cells])

        rows = ops.reshape(d_inputs, (cont.size, weights.shape[0]))
        d_bottoms: list[Expr | None] = [None] * len(context.bottoms)
        d_bottoms[0] = ops.reshape(ops.matmul(rows, self.weights.input.data), x.shape)
        d_blobs = [ops.matmul(rows.transpose(), saved.x), ops.sum(rows, 0)[0]]
        if saved.static is not None and self.weights.static is not None:
            sums = ops.sum(d_inputs, 0)[0]
            d_bottoms[2] = ops.reshape(
                ops.matmul(sums, self.weights.static.data), context.bottoms[2].shape
            )
            d_blobs.append(ops.matmul(sums.transpose(), saved.static))
        h_before = ops.reshape(saved.hidden[:-1] * saved.cont, (cont.size, self._units))
        return [*d_bottoms, *d_blobs, ops.matmul(rows.transpose(), h_before)]

    def _state_for(self, streams: int) -> list[Tensor]:
        shape = (1, streams, self._units)
        return [blob.data.view(shape, dense_strides(shape)) for blob in self.state]

    def _project(
        self, ops: Program, x: Tensor, static: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the `x`, `static` and `inputs` of `Unrolled`."""
        (steps, streams), weights = x.shape[:2], self.weights
        x = self._rows(ops, x, 2, weights.input)
        sums: Expr = ops.matmul(x, self._transposed(ops, weights.input, steps)) + weights.bias.data
        sums = ops.reshape(sums, (steps, streams, weights.bias.size))
        if static is not None and weights.static is not None:
            static = self._rows(ops, static, 1, weights.static)
            sums = sums + ops.matmul(static, weights.static.data.transpose())
        return x, static, ops.map(sums)

    def _rows(self, ops: Program, x: Tensor, axis: int, weights: Blob) -> Tensor:
        if (inputs := prod(x.shape[axis:])) != weights.shape[1]:
            raise self.error(
                f"the weights take {weights.shape[1]} inputs, "
                f"but a bottom of shape {x.shape} gives {inputs}."
            )
        return ops.reshape(x, (prod(x.shape[:axis]), inputs))

    def _transposed(self, ops: Program, weights: Blob, steps: int) -> Tensor:
        """Return the transposed weights, packed for the GEMM unless there is only one step."""
        turned = weights.data.transpose()
        if steps == 1:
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
        for name, shape in zip(self.state_names, shapes[self._hidden_index :], strict=False):
            if shape != (expected := (1, x[1], self._units)):
                raise self.error(f"the initial {name} must have shape {expected}, not {shape}.")


def _staggered(shape: Shape) -> Tensor:
    """Return a new tensor with a gap after each row.

    Widths are often powers of two, and rows that far apart evict each other from a cache.
    """
    return Tensor.dense((*shape[:-1], shape[-1] + _GAP)).narrow(len(shape) - 1, 0, shape[-1])
