"""The interface for layers. Each call records a primitive and returns its result as a new value.

Layout is chosen here, as the operations arrive: channels-last around convolution and pooling,
inherited through `map` and `reduce`, and row-major elsewhere, with copies inserted between.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

from numpy.typing import NDArray

from . import ops
from .expr import Constant, Expr, Kind, Operand, Shape, as_expr, to_int, to_real, zeros
from .formula import gathered, tensors
from .geometry import ConvGeometry, Window
from .loop import Loop, LoopSlice
from .ops import Pooling, Reduction
from .padding import TapsAsChannels, without_unused_taps
from .printing import format_ops
from .sizes import SizeTrace
from .sparsity import Densities
from .tensor import POSITIONS, Buffer, DType, Tensor, channels_last, dense_strides

Axes = int | Sequence[int] | None
StepIndexer = Callable[[Tensor], Tensor]
"""Takes a tensor with a row for each step of a loop, and returns the row of the current step."""


class Program:
    """A list of operations. Recording one touches no memory and compiles nothing."""

    def __init__(self, sizes: SizeTrace | None = None) -> None:
        self.operations: list[ops.Op] = []
        self.kept: set[Buffer] = set()
        self.observed: set[Buffer] = set()
        self.sizes = sizes  # the trace of its symbolic sizes, if it has any
        self.densities = Densities()

    def __str__(self) -> str:
        return format_ops(self.operations)

    def keep(self, value: Expr) -> Tensor:
        """Return `value` as a tensor that can be read after a run. Unneeded values are pruned."""
        tensor = self.map(value)
        self.kept.add(tensor.buffer)
        return tensor

    def observe(self, target: Tensor, value: Operand) -> None:
        """Store `value` in a persistent `target`, and change no bit of any other result."""
        self.observed.add(target.buffer)
        self.assign(target, value)

    def mark(self, label: str) -> None:
        self.operations.append(ops.Mark(label))

    def pause(self) -> None:
        self.operations.append(ops.Pause("pause"))

    @contextmanager
    def loop(self, steps: int, backwards: bool = False) -> Iterator[StepIndexer]:
        """Repeat what the block records. The body is not fused, and has no loop or host call."""
        slices: dict[Tensor, LoopSlice] = {}

        def at(rows: Tensor) -> Tensor:
            _expect_shape(rows, (steps, *rows.shape[1:]))
            if steps == 0:
                return Tensor.dense(rows.shape[1:], rows.buffer.dtype)
            return slices.setdefault(rows, LoopSlice.over(rows[::-1] if backwards else rows)).row

        start = len(self.operations)
        yield at
        body = tuple(self.operations[start:])
        self.operations[start:] = (
            [Loop(steps, body, tuple(slices.values()))] if steps and body else []
        )

    def map(self, value: Expr) -> Tensor:
        """Return `value` as a tensor. Truth values become 0 and 1."""
        if isinstance(value, Tensor) and value.buffer is not POSITIONS:
            return value
        return self.copy(value, _inherited_order(value))

    def map_all(self, values: Sequence[Expr]) -> list[Tensor]:
        """Store values of one shape in one pass, so that they compute shared parts once."""
        order = _inherited_order(values[0])
        targets = [Tensor.dense(value.shape, _dtype(value), order) for value in values]
        self.assign_all(list(zip(targets, values, strict=True)))
        return targets

    def copy(self, value: Expr, order: Sequence[int] | None = None) -> Tensor:
        """Copy `value` to a new dense tensor, with its axes in `order` (row-major if None)."""
        target = Tensor.dense(value.shape, _dtype(value), order)
        self.assign(target, value)
        return target

    def assign(self, target: Tensor, value: Operand) -> None:
        self.assign_all([(target, value)])

    def assign_all(self, assignments: Sequence[tuple[Tensor, Operand]]) -> None:
        """Store into views of one shape, in one pass. Every value sees the old contents."""
        targets = tuple(target for target, _ in assignments)
        values = tuple(
            to_real(value) if target.kind is Kind.REAL else to_int(as_expr(value))
            for target, value in assignments
        )
        if any(target.shape != targets[0].shape for target in targets):
            raise ValueError(f"expected targets of one shape but got {[t.shape for t in targets]}")
        written = {target.buffer for target in targets}
        elsewhere = [tensor for tensor in tensors(values) if tensor not in targets]
        if any(tensor.buffer in written for tensor in elsewhere + gathered(values)):
            values = tuple(self.copy(value, _inherited_order(value)) for value in values)
        self._record(op := ops.Map(targets, values))
        self.densities.follow(op)

    def like(self, value: Expr, model: Tensor) -> Tensor:
        """Copy `value` into the layout of `model`, as for a gradient that inherits none."""
        return self.copy(value, model.order)

    def empty(self, shape: Shape, models: Sequence[Tensor] = ()) -> Tensor:
        """Return a new tensor to fill with `assign`, laid out as a map of `models` would be."""
        orders = filter(None, map(_inherited_order, models))
        return Tensor.dense(shape, order=next(orders, None))

    def dense(self, value: Expr, order: Sequence[int] | None = None) -> Tensor:
        """Return `value` as a dense tensor with its axes in `order`, copying only if needed."""
        if isinstance(value, Tensor) and value.buffer is not POSITIONS and value.is_dense(order):
            return value.view(value.shape, dense_strides(value.shape, order))
        return self.copy(value, order)

    def reshape(self, value: Expr, shape: Sequence[int]) -> Tensor:
        """Reshape in Caffe's element order. The result is a view where the layout allows it."""
        tensor = self.map(value)
        view = tensor.reshaped(shape)
        return self.copy(tensor).view(shape, dense_strides(shape)) if view is None else view

    def sum(self, value: Expr, axes: Axes = None) -> Tensor:
        """Sum over `axes`, which stay with size 1. With no `axes`, return a scalar of rank 0."""
        return self._reduce(Reduction.SUM, value, axes)

    def max(self, value: Expr, axes: Axes = None) -> Tensor:
        return self._reduce(Reduction.MAX, value, axes)

    def argmax(self, value: Expr, axis: int) -> Tensor:
        return self._reduce(Reduction.ARGMAX, value, axis)

    def matmul(self, left: Expr, right: Expr) -> Tensor:
        (rows, depth), (right_depth, columns) = left.shape, right.shape
        if depth != right_depth:
            raise ValueError(f"cannot multiply {left.shape} by {right.shape}")
        target = Tensor.dense((rows, columns))
        self._record(ops.Matmul(target, self.map(to_real(left)), self.map(to_real(right))))
        return target

    def convolve(self, x: Expr, weights: Tensor, geometry: ConvGeometry) -> Tensor:
        window = geometry.window
        _expect_shape(x, (x.shape[0], weights.shape[1] * geometry.groups, *window.input))
        if smaller := without_unused_taps(geometry):
            geometry, weights = smaller[0], weights[smaller[1]]
        y = _activation((x.shape[0], weights.shape[0], *window.output))
        self._record(ops.Convolve(y, self.channels_last(x), self.dense(weights), geometry))
        return y

    def deconvolve(self, y: Expr, weights: Tensor, geometry: ConvGeometry) -> Tensor:
        """Apply the transpose of `convolve`, from the shape of its output to that of its input."""
        _expect_shape(y, (y.shape[0], weights.shape[0], *geometry.window.output))
        shape = (y.shape[0], weights.shape[1] * geometry.groups, *geometry.window.input)
        if smaller := without_unused_taps(geometry):
            geometry, weights = smaller[0], weights[smaller[1]]
        if folded := TapsAsChannels.of(geometry):
            filters = (weights.shape[0], shape[1] * folded.taps, *folded.geometry.window.kernel)
            weights = self.reshape(weights.transpose(*folded.order), filters)
            x = self.deconvolve(y, weights, folded.geometry)
            x = self.reshape(x, [shape[axis] for axis in folded.order])
            return self.channels_last(x.transpose(*map(folded.order.index, range(x.rank))))
        x, inputs = _activation(shape), (self.dense(weights), y := self.channels_last(y))
        density = self.densities[y]
        self._record(ops.ConvolveGradients(x, None, None, *inputs, geometry, density=density))
        return x

    def convolve_gradients(
        self, x: Expr, weights: Tensor, dy: Expr, geometry: ConvGeometry
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `x` and of `weights`."""
        _expect_shape(x, (dy.shape[0], weights.shape[1] * geometry.groups, *geometry.window.input))
        _expect_shape(dy, (x.shape[0], weights.shape[0], *geometry.window.output))
        if smaller := without_unused_taps(geometry):
            geometry, used = smaller
            dx, part = self.convolve_gradients(x, weights[used], dy, geometry)
            dw = self.copy(zeros(weights.shape))
            self.assign(dw[used], part)
            return dx, dw
        dx, dw = _activation(x.shape), Tensor.dense(weights.shape)
        inputs = self.channels_last(x), self.dense(weights), (dy := self.channels_last(dy))
        self._record(ops.ConvolveGradients(dx, dw, *inputs, geometry, density=self.densities[dy]))
        if TapsAsChannels.of(geometry):
            dx = self.deconvolve(dy, weights, geometry)
        return dx, dw

    def max_pool(self, x: Expr, window: Window) -> tuple[Tensor, Tensor]:
        """Return the maxima, and the index of each within its input plane."""
        _expect_shape(x, (*x.shape[:2], *window.input))
        shape = (*x.shape[:2], *window.output)
        y, argmax_indices = _activation(shape), _activation(shape, DType.INT)
        self._record(ops.Pool(y, argmax_indices, Pooling.MAX, self.channels_last(x), window))
        return y, argmax_indices

    def average_pool(self, x: Expr, window: Window) -> Tensor:
        _expect_shape(x, (*x.shape[:2], *window.input))
        y = _activation((*x.shape[:2], *window.output))
        self._record(ops.Pool(y, None, Pooling.AVERAGE, self.channels_last(x), window))
        return y

    def pool_gradient(self, dy: Expr, window: Window, argmax_indices: Tensor | None) -> Tensor:
        """Return the gradient of `max_pool`, or of `average_pool` if `argmax_indices` is None."""
        _expect_shape(dy, (*dy.shape[:2], *window.output))
        dx = _activation((*dy.shape[:2], *window.input))
        dy, method = self.channels_last(dy), Pooling.AVERAGE
        if argmax_indices is not None:
            _expect_shape(argmax_indices, dy.shape)
            method = Pooling.MAX
            argmax_indices = self.dense(argmax_indices, channels_last(argmax_indices.rank))
            self.densities.spread(dy, dx)
        self._record(ops.PoolGradient(dx, method, dy, argmax_indices, window))
        return dx

    def scatter_add(self, rows: Expr, index: Expr, count: int) -> Tensor:
        """Return `count` rows, where row r is the sum of those `rows` whose `index` is r."""
        _expect_shape(index, rows.shape[:1])
        target = Tensor.dense((count, rows.shape[1]))
        self._record(ops.ScatterAdd(target, self.dense(to_real(rows)), self.dense(to_int(index))))
        return target

    def host(
        self,
        function: Callable[..., Sequence[NDArray[Any]]],
        inputs: Sequence[Expr],
        shapes: Sequence[Shape],
    ) -> tuple[Tensor, ...]:
        """Call `function` with NumPy arrays at each run. It returns one array for each shape."""
        targets = tuple(Tensor.dense(shape) for shape in shapes)
        self.operations.append(ops.Host(targets, tuple(map(self.map, inputs)), function))
        return targets

    def channels_last(self, value: Expr) -> Tensor:
        """Return `value` in the layout of convolution and pooling, copying it if needed."""
        return self.dense(to_real(value), channels_last(len(value.shape)))

    def _reduce(self, reduction: Reduction, value: Expr, axes: Axes) -> Tensor:
        if axes is None:
            return self._reduce(reduction, value, range(len(value.shape))).view((), ())
        reduced = (axes,) if isinstance(axes, int) else tuple(sorted(axes))
        shape = [1 if axis in reduced else size for axis, size in enumerate(value.shape)]
        dtype = DType.INT if reduction is Reduction.ARGMAX else DType.REAL
        target = Tensor.dense(shape, dtype, _inherited_order(value))
        if prod(value.shape):
            self.operations.append(ops.Reduce(target, reduction, to_real(value), reduced))
        else:
            self.assign(target, float("-inf") if reduction is Reduction.MAX else 0)
        return target

    def _record(self, op: ops.Op) -> None:
        if all(tensor.size for tensor in op.reads + op.writes):
            self.operations.append(op)
        else:  # A sum over an empty axis is zero.
            self.operations += [ops.Map((t,), (Constant(0.0),)) for t in op.writes if t.size]


def _dtype(value: Expr) -> DType:
    return DType.REAL if value.kind is Kind.REAL else DType.INT


def _activation(shape: Shape, dtype: DType = DType.REAL) -> Tensor:
    return Tensor.dense(shape, dtype, channels_last(len(shape)))


def _inherited_order(value: Expr) -> Shape | None:
    """Return the axis order of the first full-size operand that is not row-major."""
    for tensor in tensors([value]):
        if tensor.shape == value.shape and all(tensor.strides) and not tensor.is_dense():
            return tensor.order
    return None


def _expect_shape(value: Expr, shape: Shape) -> None:
    if value.shape != shape:
        raise ValueError(f"expected shape {shape} but got {value.shape}")
