"""Pooling and its gradient, of any rank and window.

Both are gathers: each pixel of the target reads a box of the source. Tables give the box's range
on each axis, so borders need no code of their own and the window is not part of the kernel.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
from numpy.typing import NDArray

from ...ir.geometry import Window, divide_up
from ...ir.ops import Pool, PoolGradient, Pooling
from ...ir.sizes import larger
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Arguments, Kernel, Launch, even_block
from ..codegen.llvm_ir import Function, Int, Variable, Vector
from ..codegen.loop_nest import Axis, LoopNest, iterate_nest
from ..machine import Machine
from .epilogues import EpilogueSpec, lower_epilogue

# Vectors of channels that share the loops over one box.
_MAX_VECTORS = 4
_TASK_WORK = 1 << 15


@dataclass(frozen=True)
class _Pixel:
    image: Int
    coordinates: Sequence[Int]
    in_plane: Int
    in_batch: Int


@dataclass(frozen=True)
class PoolKernel(Kernel):
    method: Pooling
    backward: bool
    has_argmax: bool
    rank: int
    lanes: int
    vectors: int
    epilogue_spec: EpilogueSpec

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        count, last = arguments["channels"], self.rank - 1
        with (
            iterate_nest(code, arguments, _counters(self.rank)) as at,
            code.loop(0, arguments[f"target{last}"]) as x,
        ):
            coordinates = [*(at[f"axis{a}"] for a in range(last)), x]
            target = _pixel(arguments, "target", at["image"], coordinates)
            with code.loop(0, count, self.lanes * self.vectors) as first:
                channels = [
                    (first + vector * self.lanes).at_most(count - self.lanes)
                    for vector in range(self.vectors)
                ]
                is_sum = self.backward or self.method is Pooling.AVERAGE
                results = (self._sum if is_sum else self._max)(code, arguments, target, channels)
                for channel, result in zip(channels, results, strict=True):
                    address = arguments.pointer("target") + target.in_batch * count + channel
                    address.store(
                        self.epilogue_spec.apply(arguments, result, target.in_batch, channel)
                    )

    def _max(
        self, code: Function, args: Arguments, target: _Pixel, channels: Sequence[Int]
    ) -> list[Vector]:
        lowest = code.constant(float(np.finfo(np.float32).min), self.lanes)
        best = [Variable(lowest) for _ in channels]
        argmax_indices = [Variable(code.constant(-1, self.lanes, "i32")) for _ in channels]
        with self._box(code, args, target) as source:
            start = args.pointer("source") + source.in_batch * args["channels"]
            for channel, largest, argmax in zip(channels, best, argmax_indices, strict=True):
                value = (start + channel).load(self.lanes)
                wins = value > largest.value
                argmax.value = source.in_plane.splat(self.lanes).where(wins, argmax.value)
                largest.value = value.where(wins, largest.value)
        if self.has_argmax:
            start = args.pointer("argmax_indices", "i32") + target.in_batch * args["channels"]
            for channel, argmax in zip(channels, argmax_indices, strict=True):
                (start + channel).store(argmax.value)
        return [largest.value for largest in best]

    def _sum(
        self, code: Function, args: Arguments, target: _Pixel, channels: Sequence[Int]
    ) -> list[Vector]:
        totals = [Variable(code.constant(0, self.lanes)) for _ in channels]
        with self._box(code, args, target) as source:
            offset = source.in_batch * args["channels"]
            for channel, total in zip(channels, totals, strict=True):
                value = (args.pointer("source") + offset + channel).load(self.lanes)
                if self.method is Pooling.MAX:
                    argmax = (args.pointer("argmax_indices", "i32") + offset + channel).load(
                        self.lanes
                    )
                    total.value += value.where(argmax.equals(target.in_plane.splat(self.lanes)), 0)
                elif self.backward:
                    total.value = value.multiply_add(self._inverse_area(args, source), total.value)
                else:
                    total.value += value
        if self.backward:
            return [total.value for total in totals]
        return [total.value * self._inverse_area(args, target) for total in totals]

    def _inverse_area(self, args: Arguments, output: _Pixel) -> Vector:
        return (args.pointer("inverse_areas") + output.in_plane).broadcast(self.lanes)

    @contextmanager
    def _box(self, code: Function, args: Arguments, target: _Pixel) -> Iterator[_Pixel]:
        ranges = [
            args.pointer(f"ranges{axis}", "i64") + coordinate * 2
            for axis, coordinate in enumerate(target.coordinates)
        ]
        bounds = [(entry[0], entry[1]) for entry in ranges]
        with ExitStack() as loops:
            coordinates = [loops.enter_context(code.loop(*pair)) for pair in bounds]
            yield _pixel(args, "source", target.image, coordinates)


def _pixel(args: Arguments, name: str, image: Int, coordinates: Sequence[Int]) -> _Pixel:
    in_plane = coordinates[0]
    for axis, coordinate in enumerate(coordinates[1:], 1):
        in_plane = in_plane * args[f"{name}{axis}"] + coordinate
    return _Pixel(image, coordinates, in_plane, image * args[f"{name}_area"] + in_plane)


def _counters(rank: int) -> list[str]:
    return ["image", *(f"axis{axis}" for axis in range(rank - 1))]


def lower_pooling(op: Pool | PoolGradient, machine: Machine) -> Launch:
    backward = isinstance(op, PoolGradient)
    source = op.dy if isinstance(op, PoolGradient) else op.x
    window, (batch, channels, *sizes) = op.window, op.target.shape
    epilogue_spec, epilogue_arguments = lower_epilogue(op.epilogue)
    lanes = machine.lanes_for(channels)
    vectors = even_block(divide_up(channels, lanes), _MAX_VECTORS)
    has_argmax = op.argmax_indices is not None
    kernel = PoolKernel(op.method, backward, has_argmax, window.rank, lanes, vectors, epilogue_spec)

    counters = _counters(window.rank)
    lines = [Axis(size, {name: 1}) for size, name in zip([batch, *sizes], counters, strict=False)]
    line_work = larger(source.size, op.target.size) // prod(axis.extent for axis in lines)
    nest = LoopNest(lines, larger(1, _TASK_WORK // line_work))
    arguments: dict[str, Argument] = {
        **nest.arguments(counters),
        **epilogue_arguments,
        **_image_arguments("source", source),
        **_image_arguments("target", op.target),
        **{f"ranges{a}": partial(_ranges, window, a, backward) for a in range(window.rank)},
        "channels": channels,
    }
    if op.argmax_indices is not None:
        arguments["argmax_indices"] = op.argmax_indices
    if op.method is Pooling.AVERAGE:
        arguments["inverse_areas"] = partial(_inverse_areas, window)
    return Launch(
        kernel, arguments, nest.tasks, ["target"] if backward else ["target", "argmax_indices"]
    )


def _image_arguments(name: str, images: Tensor) -> dict[str, Argument]:
    sizes = {f"{name}{axis}": size for axis, size in enumerate(images.shape[2:])}
    return {name: images, f"{name}_area": prod(images.shape[2:]), **sizes}


def _inverse_areas(window: Window) -> NDArray[np.float32]:
    """Return the reciprocal of the divisor of each output's average."""
    divisors = np.ones((), np.float32)
    for axis in range(window.rank):
        divisors = np.multiply.outer(divisors, np.array(window.divisors(axis), np.float32))
    with np.errstate(divide="ignore"):  # an empty window averages to NaN, as in Caffe
        return np.reciprocal(divisors)


def _ranges(window: Window, axis: int, backward: bool) -> NDArray[np.int64]:
    """Return (start, stop) of the inputs under each output, or of the outputs over each input."""
    starts = np.arange(window.output[axis]) * window.stride[axis] - window.pad[axis]
    stops = starts + window.kernel[axis]
    if backward:
        inputs = np.arange(window.input[axis])
        bounds = [np.searchsorted(edges, inputs, "right") for edges in (stops, starts)]
    else:
        bounds = [edges.clip(0, window.input[axis]) for edges in (starts, stops)]
    return np.stack(bounds, axis=1).astype(np.int64)
