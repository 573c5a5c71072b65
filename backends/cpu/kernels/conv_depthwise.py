"""Lowers depthwise convolution, and that of narrow groups, to the kernels that suit them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod

import numpy as np
from numpy.typing import NDArray

from ...ir.expr import Expr, Shape, where
from ...ir.geometry import ConvGeometry, Window, divide_up
from ...ir.ops import Convolve, ConvolveGradients, Epilogue
from ...ir.sizes import larger
from ...ir.tensor import Tensor, dense_strides, gather, positions_along
from ..codegen.kernel import Argument, Launch, round_up
from ..codegen.loop_nest import Axis, LoopNest
from ..machine import Machine
from .depthwise_kernels import Column, DepthwiseKernel, DepthwiseWeightsKernel, counters
from .epilogues import lower_epilogue
from .maps import assign
from .reductions import sum_partials

# These bound the size of a kernel's tables and of its unrolled code.
_MAX_TAPS, _MAX_UNROLLED, _MAX_STRIDE = 256, 64, 8
_MAX_PIXELS = 8
_TASK_ELEMENTS = 1 << 13
_GRADIENT_TASKS = 32

_Met = Callable[..., NDArray[np.int64]]


def is_applicable(weights: Tensor, geometry: ConvGeometry, machine: Machine) -> bool:
    group, window = weights.shape[1], geometry.window
    return (
        geometry.groups > 1
        and weights.shape[0] == geometry.groups * group
        and group <= machine.lanes // 2
        and window.taps <= _MAX_TAPS
        and window.kernel[-1] * group <= _MAX_UNROLLED
        and window.stride[-1] <= _MAX_STRIDE
    )


@dataclass(frozen=True)
class _Walk:
    """A walk over the pixels of `images`, which reads `source`: x for y, or dy for dx."""

    images: Tensor
    source: Tensor
    window: Window
    is_backward: bool
    group: int
    machine: Machine

    @property
    def lanes(self) -> int:
        return self.machine.lanes_for(self.images.shape[1]) // self.group * self.group

    @property
    def pixels(self) -> int:
        """Return the length of a chunk. Its sums take up to half of the registers."""
        pixels = min(_MAX_PIXELS, self.machine.registers // 2 // self.group)
        return round_up(pixels, self.window.stride[-1]) if self.is_backward else pixels

    def kernel_fields(self) -> tuple[Shape, int, int, int, tuple[Column, ...]]:
        uses = defaultdict[int, list[tuple[int, int]]](list)
        for use, column in self._columns().items():
            uses[column].append(use)
        columns = tuple(Column(n - min(uses), tuple(uses[n])) for n in sorted(uses))
        return self.window.kernel, self.lanes, self.group, self.pixels, columns

    def loops(self, least_lines: int) -> tuple[LoopNest, dict[str, Argument]]:
        (batch, channels, *sizes, width), source, w = self.images.shape, self.source, self.window
        names = counters(len(sizes))
        lines = [
            Axis(size, {name: 1 if n else source.strides[0], "pixel": prod(sizes[n:]) * width})
            for n, (name, size) in enumerate(zip(names, [batch, *sizes], strict=False))
        ]
        nest = LoopNest(lines, larger(least_lines, _TASK_ELEMENTS // (width * channels)))
        met, stride = _outputs_met if self.is_backward else _inputs_met, w.stride[-1]
        axes = zip(
            source.strides[2:-1], w.input, w.output, w.kernel, w.stride, w.pad, w.dilation,
            strict=False,
        )  # fmt: skip
        arguments: dict[str, Argument] = {
            **nest.arguments(names),
            **{f"offsets{a}": partial(_offsets, met, *axis) for a, axis in enumerate(axes)},
            "source": source,
            "zeros": np.zeros(channels, np.float32),
            "channels": channels,
            "width": width,
            "source_width": source.shape[-1],
            "first_column": min(self._columns().values()),
            "chunk_step": self.pixels // stride if self.is_backward else self.pixels * stride,
            # These two only guide the prefetching.
            "source_line": (source.shape[-1] if sizes else 2 * self.pixels) * channels,
            "pace": channels * (1 if self.is_backward else prod(w.stride[-2:])),
        }
        return nest, arguments

    def _columns(self) -> dict[tuple[int, int], int]:
        """Return the column of the source that each pixel and tap of a line's first chunk meet."""
        w = self.window
        taps, stride, pad, dilation = (int(x[-1]) for x in (w.kernel, w.stride, w.pad, w.dilation))
        pairs = [(n, tap) for n in range(self.pixels) for tap in range(taps)]
        if not self.is_backward:
            return {(n, tap): n * stride - pad + tap * dilation for n, tap in pairs}
        places = {(n, tap): divmod(n + pad - tap * dilation, stride) for n, tap in pairs}
        return {pair: column for pair, (column, rest) in places.items() if rest == 0}


def lower_convolve(op: Convolve, machine: Machine) -> list[Launch]:
    walk = _Walk(op.target, op.x, op.geometry.window, False, op.weights.shape[1], machine)
    return _weighted_sum(walk, _by_group(op.weights), op.epilogue)


def lower_gradients(op: ConvolveGradients, machine: Machine) -> list[Launch]:
    window, group, launches = op.geometry.window, op.weights.shape[1], list[Launch]()
    if op.x is not None and op.weight_gradient is not None:
        walk = _Walk(op.dy, op.x, window, False, group, machine)
        launches += _weight_gradient(walk, _by_group(op.weight_gradient))
    if op.target is not None:
        walk = _Walk(op.target, op.dy, window, True, group, machine)
        launches += _weighted_sum(walk, _by_group(op.weights).transpose(0, 2, 1, 3), op.epilogue)
    return launches


def _by_group(weights: Tensor) -> Tensor:
    """View the weights as (groups, outputs, inputs, taps)."""
    channels, group, *kernel = weights.shape
    shape = (channels // group, group, group, prod(kernel))
    return weights.view(shape, dense_strides(shape))


def _modulo(index: Expr, size: int) -> Expr:
    return where(index < size, index, index - size)


def _weight_gradient(walk: _Walk, dw: Tensor) -> list[Launch]:
    (_, group, _, taps), dy = dw.shape, walk.images
    lines = dy.size // (dy.shape[1] * dy.shape[-1])
    nest, arguments = walk.loops(divide_up(lines, _GRADIENT_TASKS))
    partials = Tensor.dense((nest.tasks, *dw.shape), order=(0, 4, 2, 1, 3))
    arguments |= {"dy": dy, "partials": partials}
    kernel = DepthwiseWeightsKernel(*walk.kernel_fields())
    scratch = taps * group * round_up(dy.shape[1], walk.lanes)
    summing = Launch(kernel, arguments, nest.tasks, ["partials"], scratch)
    if group == 1:
        return [summing, *sum_partials(dw, partials)]
    sums = Tensor.dense(dw.shape, order=(3, 1, 0, 2))
    rotation = positions_along(dw.shape, 1) + (group - positions_along(dw.shape, 2))
    return [
        summing,
        *sum_partials(sums, partials),
        assign(dw, gather(sums, _modulo(rotation, group), 1)),
    ]


def _weighted_sum(walk: _Walk, weights: Tensor, epilogue: Epilogue | None) -> list[Launch]:
    packed, packing = _packed(weights, walk.lanes // walk.group)
    nest, arguments = walk.loops(1)
    epilogue_spec, epilogue_arguments = lower_epilogue(epilogue)
    arguments |= {**epilogue_arguments, "target": walk.images, "weights": packed}
    summing = DepthwiseKernel(*walk.kernel_fields(), epilogue_spec)
    return [*packing, Launch(summing, arguments, nest.tasks, ["target"])]


def _packed(weights: Tensor, together: int) -> tuple[Tensor, list[Launch]]:
    """Pack the weights in the order (vectors, taps, rotations, `together` groups, inputs)."""
    groups, group, _, taps = weights.shape
    shape = (divide_up(groups, together), together, group, group, taps)
    packed = Tensor.dense(shape, order=(0, 4, 2, 1, 3))
    strides = (together * weights.strides[0], *weights.strides)
    parts = [(packed[: groups // together], 0)]
    if groups % together:
        parts.append((packed[-1:], groups - together))
    launches = []
    for part, first in parts:
        source = weights[first:].view(part.shape, strides)
        output = positions_along(part.shape, 2) + positions_along(part.shape, 3)
        launches.append(
            assign(part, source if group == 1 else gather(source, _modulo(output, group), 2))
        )
    return packed, launches


@lru_cache(maxsize=256)
def _inputs_met(*sizes: int) -> NDArray[np.int64]:
    """Return the input that each (output, tap) reads on one axis, or -1 for padding."""
    inputs, outputs, kernel, stride, pad, dilation = sizes
    starts = np.arange(outputs, dtype=np.int64) * stride - pad
    places = starts[:, None] + np.arange(kernel) * dilation
    return np.where((places >= 0) & (places < inputs), places, -1)


@lru_cache(maxsize=256)
def _outputs_met(*sizes: int) -> NDArray[np.int64]:
    """Return the output that each (input, tap) contributes to, or -1."""
    forward = _inputs_met(*sizes)
    outputs, taps = np.nonzero(forward >= 0)
    table = np.full((sizes[0], forward.shape[1]), -1, np.int64)
    table[forward[outputs, taps], taps] = outputs
    return table


def _offsets(met: _Met, step: int, *sizes: int) -> NDArray[np.int64]:
    return met(*sizes) * step
