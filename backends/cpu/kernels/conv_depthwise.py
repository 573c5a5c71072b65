"""Depthwise convolution and its gradients, vectorised across the channels.

A table for each axis says which coordinate of the source each tap meets. So stride, dilation,
padding and direction are not part of a kernel, and no input is copied.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod

import numpy as np
from numpy.typing import NDArray

from ...ir.expr import Shape
from ...ir.geometry import ConvGeometry, Window, divide_up
from ...ir.ops import Convolve, ConvolveGradients, Epilogue
from ...ir.sizes import larger
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Arguments, Kernel, Launch, Table, round_up
from ..codegen.llvm_ir import Bit, Function, Int, Pointer
from ..codegen.loop_nest import Axis, LoopNest, iterate_nest
from ..machine import Machine
from .epilogues import EpilogueSpec, channel_vectors, lower_epilogue
from .maps import assign
from .reductions import sum_partials

_MAX_TAPS = 49
_TASK_ELEMENTS = 1 << 13
_GRADIENT_TASKS = 32

_Met = Callable[..., NDArray[np.int64]]


def is_applicable(weights: Tensor, geometry: ConvGeometry) -> bool:
    one_each = weights.shape[:2] == (geometry.groups, 1)
    return one_each and geometry.groups > 1 and geometry.window.taps <= _MAX_TAPS


@dataclass(frozen=True)
class _Gathering(Kernel):
    kernel: Shape
    lanes: int

    @contextmanager
    def pixels(self, code: Function, args: Arguments) -> Iterator[tuple[Int, list[Pointer]]]:
        """Yield each pixel of this task, and for each tap a pointer to its source or to zeros."""
        last = len(self.kernel) - 1
        with iterate_nest(code, args, _counters(last)) as at:
            line = [(args.pointer("source") + at["image"], Bit(code, "true"))]
            for axis in range(last):
                line = self._spread(args, line, axis, at[f"axis{axis}"])
            with code.loop(0, args["width"]) as x:
                taps = self._spread(args, line, last, x)
                yield at["pixel"] + x, [ok.select(tap, args.pointer("zeros")) for tap, ok in taps]

    def _spread(
        self, args: Arguments, taps: Sequence[tuple[Pointer, Bit]], axis: int, coordinate: Int
    ) -> list[tuple[Pointer, Bit]]:
        row = args.pointer(f"offsets{axis}", "i64") + coordinate * self.kernel[axis]
        offsets = [row[tap] for tap in range(self.kernel[axis])]
        return [(start + step, inside & (step >= 0)) for start, inside in taps for step in offsets]


@dataclass(frozen=True)
class DepthwiseKernel(_Gathering):
    epilogue_spec: EpilogueSpec

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        channels, lanes = arguments["channels"], self.lanes
        with (
            self.pixels(code, arguments) as (pixel, taps),
            channel_vectors(channels, lanes) as channel,
        ):
            total, weights = code.constant(0, lanes), arguments.pointer("weights") + channel
            for tap in taps:
                total = (tap + channel).load(lanes).multiply_add(weights.load(lanes), total)
                weights = (weights + arguments["tap_step"]).opaque()
            address = arguments.pointer("target") + pixel * channels + channel
            address.store(self.epilogue_spec.apply(arguments, total, pixel, channel))


@dataclass(frozen=True)
class DepthwiseWeightsKernel(_Gathering):
    """Sums the weight gradient in each task's scratch, where the last vector does not overlap."""

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        channels, lanes, count = arguments["channels"], self.lanes, prod(self.kernel)

        @contextmanager
        def vectors() -> Iterator[tuple[Int, list[Pointer]]]:
            with code.loop(0, channels, lanes) as nominal:
                sums = code.scratch + nominal * count
                yield nominal.at_most(channels - lanes), [sums + n * lanes for n in range(count)]

        with vectors() as (_, sums):
            for total in sums:
                total.store(code.constant(0, lanes))
        with self.pixels(code, arguments) as (pixel, taps), vectors() as (channel, sums):
            dy = (arguments.pointer("dy") + pixel * channels + channel).load(lanes)
            for tap, total in zip(taps, sums, strict=True):
                total.store((tap + channel).load(lanes).multiply_add(dy, total.load(lanes)))
        with vectors() as (channel, sums):
            for number, total in enumerate(sums):
                address = arguments.pointer("partials") + (code.task * count + number) * channels
                (address + channel).store(total.load(lanes))


def lower_convolve(op: Convolve, machine: Machine) -> list[Launch]:
    tables = _tables(_inputs_met, op.geometry.window, op.x)
    return _weighted_sum(op.target, op.x, tables, op.weights, op.epilogue, machine)


def lower_gradients(op: ConvolveGradients, machine: Machine) -> list[Launch]:
    window, launches = op.geometry.window, list[Launch]()
    if op.x is not None and op.weight_gradient is not None:
        channels, lanes = op.x.shape[1], machine.lanes_for(op.x.shape[1])
        lines = op.dy.size // (channels * op.dy.shape[-1])
        nest, arguments = _gathering(
            op.dy, op.x, _tables(_inputs_met, window, op.x), divide_up(lines, _GRADIENT_TASKS)
        )
        shape = (nest.tasks, channels, *window.kernel)
        partials = Tensor.dense(shape, order=(0, *range(2, len(shape)), 1))
        arguments |= {"dy": op.dy, "partials": partials}
        kernel = DepthwiseWeightsKernel(window.kernel, lanes)
        scratch = window.taps * round_up(channels, lanes)
        launches.append(Launch(kernel, arguments, nest.tasks, ["partials"], scratch))
        launches += sum_partials(op.weight_gradient[:, 0], partials)
    if op.target is not None:
        tables = _tables(_outputs_met, window, op.dy)
        launches += _weighted_sum(op.target, op.dy, tables, op.weights, op.epilogue, machine)
    return launches


def _weighted_sum(
    target: Tensor,
    source: Tensor,
    tables: Sequence[Table],
    weights: Tensor,
    epilogue: Epilogue | None,
    machine: Machine,
) -> list[Launch]:
    channels, _, *kernel = weights.shape
    # Taps that are a power of two apart would conflict in one cache set.
    step = round_up(channels, 32) + 16
    packed = Tensor.dense((step, *kernel), order=(*range(1, len(kernel) + 1), 0))[:channels]
    nest, arguments = _gathering(target, source, tables, 1)
    epilogue_spec, epilogue_arguments = lower_epilogue(epilogue)
    arguments |= {**epilogue_arguments, "target": target, "weights": packed, "tap_step": step}
    summing = DepthwiseKernel(tuple(kernel), machine.lanes_for(channels), epilogue_spec)
    return [assign(packed, weights[:, 0]), Launch(summing, arguments, nest.tasks, ["target"])]


def _gathering(
    walked: Tensor, source: Tensor, tables: Sequence[Table], least_lines: int
) -> tuple[LoopNest, dict[str, Argument]]:
    batch, channels, *sizes, width = walked.shape
    counters = _counters(len(sizes))
    lines = [
        Axis(size, {name: source.strides[0] if n == 0 else 1, "pixel": prod(sizes[n:]) * width})
        for n, (name, size) in enumerate(zip(counters, [batch, *sizes], strict=False))
    ]
    nest = LoopNest(lines, larger(least_lines, _TASK_ELEMENTS // (width * channels)))
    arguments: dict[str, Argument] = {
        **nest.arguments(counters),
        **{f"offsets{a}": table for a, table in enumerate(tables)},
        "source": source,
        "zeros": np.zeros(channels, np.float32),
        "channels": channels,
        "width": width,
    }
    return nest, arguments


def _counters(outer_axes: int) -> list[str]:
    return ["image", *(f"axis{axis}" for axis in range(outer_axes)), "pixel"]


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


def _tables(met: _Met, window: Window, source: Tensor) -> list[Table]:
    columns = window.input, window.output, window.kernel, window.stride, window.pad, window.dilation
    rows = zip(source.strides[2:], *columns, strict=True)
    return [partial(_offsets, met, *row) for row in rows]
