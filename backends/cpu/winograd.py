"""Winograd convolution: 3x3 with a quarter of the multiplications, 5x5 and up with a sixth."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from ..expr import Constant
from ..geometry import ConvGeometry, Window, divide_up
from ..ops import Convolve, ConvolveGradients
from ..tensor import Tensor
from .epilogues import finish_apart, finish_of
from .gemm import Gemm
from .kernel import Argument, Launch, even_block, round_up
from .machine import Machine
from .maps import assign
from .reductions import sum_partials
from .transforms import TILES
from .winograd_kernels import WinogradBackward, WinogradForward, WinogradWeights

# With fewer channels the transforms cost more than the products save.
_MIN_CHANNELS = 8
# Points whose distance is a multiple of 4 KB would fight over one set of the cache.
_SKEW = 16
_GROUP = 24
_MAX_SLOTS = 16
# Beyond so many floats, fetching the weights at the points costs more than a few tiles save.
_CACHED = 1 << 18
# Floats of a large kernel at the points. Each thread needs as much again for the gradient.
_MAX_TRANSFORMED = 1 << 24


def suits(batch: int, weights: Tensor, geometry: ConvGeometry, machine: Machine) -> bool:
    window = geometry.window
    if geometry.direct or not window.stride == window.dilation == (1, 1):
        return False
    problem = Problem.of(batch, weights, geometry, machine)
    side = window.kernel[0]
    if not 3 <= side == window.kernel[1] or min(problem.inputs, problem.outputs) < _MIN_CHANNELS:
        return False
    tiles, transformed = (
        batch * problem.image_tiles,
        problem.points * problem.depth * problem.outputs,
    )
    # Small weights take it at any size, so that a new one needs no other kernel.
    if side in (3, 5):
        return 2 * tiles >= _GROUP or transformed <= _CACHED
    # A large kernel often stands for an InnerProduct, and then leaves its tiles nearly empty.
    products = problem.image_tiles * problem.points * problem.cuts**2
    return (
        2 * products <= prod(window.output) * side**2
        and tiles >= _GROUP
        and transformed <= _MAX_TRANSFORMED
    )


@dataclass(frozen=True)
class Problem:
    """The sizes of one group of a convolution."""

    window: Window
    groups: int
    batch: int
    inputs: int
    outputs: int
    lanes: int

    @staticmethod
    def of(batch: int, weights: Tensor, geometry: ConvGeometry, machine: Machine) -> "Problem":
        inputs, outputs = weights.shape[1], weights.shape[0] // geometry.groups
        lanes = machine.lanes_for(min(inputs, outputs))
        return Problem(geometry.window, geometry.groups, batch, inputs, outputs, lanes)

    @property
    def cuts(self) -> int:
        """Into how many parts each side of the kernel is cut."""
        return divide_up(self.window.kernel[0], max(TILES))

    @property
    def kernel(self) -> int:
        """The side of a part."""
        return divide_up(self.window.kernel[0], self.cuts)

    @property
    def depth(self) -> int:
        return self.inputs * self.cuts**2

    @property
    def tile(self) -> int:
        return TILES[self.kernel]

    @property
    def points(self) -> int:
        return (self.tile + self.kernel - 1) ** 2

    @property
    def image_tiles(self) -> int:
        return prod(divide_up(size, self.tile) for size in self.window.output)

    def row(self, channels: int) -> int:
        return round_up(channels, self.lanes)

    def part(self, tensor: Tensor, group: int, axis: int = 1) -> Tensor:
        size = tensor.shape[axis] // self.groups
        return tensor.narrow(axis, group * size, size)

    def tiling(self, per_task: int) -> tuple[dict[str, Argument], int]:
        """The arguments that both directions take, and the scratch that the tiles need."""
        group = even_block(per_task, _GROUP)
        widest = max(self.inputs, self.outputs) * self.groups
        arguments: dict[str, Argument] = {
            "gemm": Gemm(self.lanes),
            "zeros": np.zeros(widest * (self.tile + self.kernel), np.float32),
            "tiles": self.batch * self.image_tiles,
            "image_tiles": self.image_tiles,
            "row_tiles": divide_up(self.window.output[1], self.tile),
            "per_task": per_task,
            "group": group,
        }
        scratch = 0
        for name, channels, cuts, size, pad in (
            ("x", self.inputs, self.cuts, self.window.input, self.window.pad),
            ("y", self.outputs, 1, self.window.output, (0, 0)),
        ):
            row = self.row(channels * cuts**2)
            point = skewed(group * row)
            arguments |= {
                f"{name}_cuts": cuts,
                f"{name}_channels": channels,
                f"{name}_pixel": channels * self.groups,
                f"{name}_height": size[0],
                f"{name}_width": size[1],
                f"{name}_top": pad[0],
                f"{name}_left": pad[1],
                f"{name}_row": row,
                f"{name}_point": point,
                f"{name}_scratch": scratch,
            }
            scratch += self.points * point
        return arguments, scratch

    def at_taps(self, count: int, rows: int, columns: int) -> Tensor:
        """`count` times (columns, rows, *kernel), laid out as the kernels have their matrices."""
        shape = (count, self.row(columns), rows, self.kernel, self.kernel)
        return Tensor.dense(shape, order=(0, 3, 4, 2, 1))[:, :columns]

    def kernel_parts(self, weights: Tensor, stacked: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of the weights, and its place in (outputs, depth, *kernel)."""
        for number, corner in enumerate(np.ndindex(self.cuts, self.cuts)):
            part = weights[:, :, *(slice(n * self.kernel, (n + 1) * self.kernel) for n in corner)]
            place = stacked.narrow(1, number * self.inputs, self.inputs)
            yield part, place[:, :, : part.shape[2], : part.shape[3]]

    def transformed(self, weights: Tensor, turn: bool) -> tuple[dict[str, Argument], list[Launch]]:
        """Takes the weights to the points: as (depth, outputs), or with `turn` the other way."""
        rows, columns = (self.outputs, self.depth) if turn else (self.depth, self.outputs)
        taps, size = self.at_taps(1, rows, columns)[0], rows * self.row(columns)
        is_ragged = self.cuts * self.kernel > weights.shape[2]
        launches = [assign(taps, Constant(0.0))] if is_ragged else []
        stacked = taps.transpose(1, 0, 2, 3) if turn else taps
        launches += [assign(place, part) for part, place in self.kernel_parts(weights, stacked)]
        result: dict[str, Argument] = {
            "weights": Tensor.dense((self.points, skewed(size))),
            "weights_point": skewed(size),
        }
        per_task = 32
        arguments: dict[str, Argument] = {
            **result,
            "taps": taps,
            "size": size,
            "per_task": per_task,
        }
        tasks = divide_up(size // self.lanes, per_task)
        transform = Launch(WinogradWeights(self.kernel, self.lanes), arguments, tasks, ["weights"])
        return result, [*launches, transform]

    def summed(self, dw: Tensor, partials: Tensor) -> list[Launch]:
        if self.cuts == 1:
            return sum_partials(dw, partials)
        sums = Tensor.dense(partials.shape[1:], order=(2, 3, 1, 0))
        copies = [assign(part, place) for part, place in self.kernel_parts(dw, sums)]
        return sum_partials(sums, partials) + copies


def skewed(size: int) -> int:
    return round_up(size, 2 * _SKEW) + _SKEW


def lower_convolve(op: Convolve, machine: Machine) -> list[Launch]:
    problem = Problem.of(op.x.shape[0], op.weights, op.geometry, machine)
    tiles = problem.batch * problem.image_tiles
    per_task = even_block(tiles, min(_GROUP, divide_up(tiles, 2)))
    tiling, scratch = problem.tiling(per_task)
    fused = op.epilogue if problem.groups == 1 else None
    finish, epilogue_arguments = finish_of(fused)
    kernel = WinogradForward(problem.kernel, problem.lanes, finish)
    launches = []
    for group in range(problem.groups):
        weights, transforming = problem.transformed(problem.part(op.weights, group, 0), False)
        images = {"x": problem.part(op.x, group), "y": problem.part(op.target, group)}
        arguments = {**tiling, **weights, **images, **epilogue_arguments}
        launches += [
            *transforming,
            Launch(kernel, arguments, divide_up(tiles, per_task), ["y"], scratch),
        ]
    return launches + ([] if fused else finish_apart(op.epilogue, op.target, op.target))


def lower_gradients(op: ConvolveGradients, machine: Machine) -> list[Launch]:
    problem = Problem.of(op.dy.shape[0], op.weights, op.geometry, machine)
    # Each slot pays for transforming its sums back, so it should have a few groups of tiles.
    worthwhile = problem.batch * problem.image_tiles // (4 * _GROUP)
    slots = min(_MAX_SLOTS, 1 << max(worthwhile, 2).bit_length() - 1)
    images = divide_up(problem.batch, slots)
    slots = divide_up(problem.batch, images)
    tiling, scratch = problem.tiling(images * problem.image_tiles)
    sums_point = skewed(problem.depth * problem.row(problem.outputs))
    tiling |= {"sums_scratch": scratch, "sums_point": sums_point}
    if op.x is not None:
        scratch += problem.points * sums_point
    fused = op.epilogue if problem.groups == 1 else None
    finish, epilogue_arguments = finish_of(fused)
    wanted = op.target is not None, op.x is not None
    kernel = WinogradBackward(problem.kernel, problem.lanes, finish, *wanted)

    launches: list[Launch] = []
    for group in range(problem.groups):
        arguments = {**tiling, **epilogue_arguments, "dy": problem.part(op.dy, group)}
        summing = []
        if op.target is not None:
            weights, transforming = problem.transformed(problem.part(op.weights, group, 0), True)
            arguments |= {**weights, "dx": problem.part(op.target, group)}
            launches += transforming
        if op.x is not None and op.weight_gradient is not None:
            partials = problem.at_taps(slots, problem.depth, problem.outputs)
            arguments |= {"x": problem.part(op.x, group), "partials": partials}
            summing = problem.summed(problem.part(op.weight_gradient, group, 0), partials)
        launches += [Launch(kernel, arguments, slots, ["dx", "partials"], scratch), *summing]
    if op.target is not None and fused is None:
        launches += finish_apart(op.epilogue, op.target, op.target)
    return launches
