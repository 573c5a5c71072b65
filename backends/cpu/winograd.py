"""Winograd convolution: 3x3 with a quarter of the multiplications, 5x5 with a sixth."""

from dataclasses import dataclass
from math import prod

import numpy as np

from ..geometry import ConvGeometry, Window
from ..ops import Convolve, ConvolveGradients
from ..tensor import Tensor
from .direct import sum_partials
from .epilogues import finish_apart, finish_of
from .gemm import Gemm
from .kernel import Argument, Launch, divide_up, even_block, round_up
from .machine import Machine
from .maps import assign
from .transforms import TILE
from .winograd_kernels import WinogradBackward, WinogradForward, WinogradWeights

# With fewer channels the transforms cost more than the products save.
_MIN_CHANNELS = 8
# Points whose distance is a multiple of 4 KB would fight over one set of the cache.
_SKEW = 16
_GROUP = 24
_MAX_SLOTS = 8


def suits(weights: Tensor, geometry: ConvGeometry) -> bool:
    """The image's size plays no part, so that a new one needs no other kernel."""
    window = geometry.window
    return (
        not geometry.direct
        and window.kernel in ((3, 3), (5, 5))
        and window.stride == window.dilation == (1, 1)
        and min(weights.shape[0] // geometry.groups, weights.shape[1]) >= _MIN_CHANNELS
    )


@dataclass(frozen=True)
class _Problem:
    """The sizes of one group of a convolution."""

    window: Window
    groups: int
    batch: int
    inputs: int
    outputs: int
    lanes: int

    @staticmethod
    def of(batch: int, weights: Tensor, geometry: ConvGeometry, machine: Machine) -> "_Problem":
        inputs, outputs = weights.shape[1], weights.shape[0] // geometry.groups
        lanes = machine.lanes_for(min(inputs, outputs))
        return _Problem(geometry.window, geometry.groups, batch, inputs, outputs, lanes)

    @property
    def kernel(self) -> int:
        return self.window.kernel[0]

    @property
    def points(self) -> int:
        return (TILE + self.kernel - 1) ** 2

    @property
    def image_tiles(self) -> int:
        return prod(divide_up(size, TILE) for size in self.window.output)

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
            "zeros": np.zeros(widest * (TILE + self.kernel), np.float32),
            "tiles": self.batch * self.image_tiles,
            "image_tiles": self.image_tiles,
            "row_tiles": divide_up(self.window.output[1], TILE),
            "per_task": per_task,
            "group": group,
        }
        scratch = 0
        for name, channels, size, pad in (
            ("x", self.inputs, self.window.input, self.window.pad),
            ("y", self.outputs, self.window.output, (0, 0)),
        ):
            point = _skewed(group * self.row(channels))
            arguments |= {
                f"{name}_channels": channels,
                f"{name}_pixel": channels * self.groups,
                f"{name}_height": size[0],
                f"{name}_width": size[1],
                f"{name}_top": pad[0],
                f"{name}_left": pad[1],
                f"{name}_row": self.row(channels),
                f"{name}_point": point,
                f"{name}_scratch": scratch,
            }
            scratch += self.points * point
        return arguments, scratch

    def at_taps(self, count: int, rows: int, columns: int) -> Tensor:
        """`count` times (columns, rows, *kernel), laid out as the kernels have their matrices."""
        shape = (count, self.row(columns), rows, *self.window.kernel)
        return Tensor.dense(shape, order=(0, 3, 4, 2, 1))[:, :columns]

    def transformed(self, weights: Tensor) -> tuple[dict[str, Argument], list[Launch]]:
        """Takes a view (columns, rows, *kernel) of the weights to the points."""
        columns, rows = weights.shape[:2]
        taps, size = self.at_taps(1, rows, columns)[0], rows * self.row(columns)
        result: dict[str, Argument] = {
            "weights": Tensor.dense((self.points, _skewed(size))),
            "weights_point": _skewed(size),
        }
        per_task = 32
        arguments: dict[str, Argument] = {
            **result,
            "taps": taps,
            "size": size,
            "per_task": per_task,
        }
        tasks = divide_up(size // self.lanes, per_task)
        transform = Launch(WinogradWeights(self.kernel, self.lanes), arguments, tasks)
        return result, [assign(taps, weights), transform]


def _skewed(size: int) -> int:
    return round_up(size, 2 * _SKEW) + _SKEW


def lower_convolve(op: Convolve, machine: Machine) -> list[Launch]:
    problem = _Problem.of(op.x.shape[0], op.weights, op.geometry, machine)
    tiles = problem.batch * problem.image_tiles
    per_task = even_block(tiles, min(_GROUP, divide_up(tiles, 2)))
    tiling, scratch = problem.tiling(per_task)
    fused = op.epilogue if problem.groups == 1 else None
    finish, epilogue_arguments = finish_of(fused)
    kernel = WinogradForward(problem.kernel, problem.lanes, finish)
    launches = []
    for group in range(problem.groups):
        weights, transforming = problem.transformed(problem.part(op.weights, group, 0))
        images = {"x": problem.part(op.x, group), "y": problem.part(op.target, group)}
        arguments = {**tiling, **weights, **images, **epilogue_arguments}
        launches += [*transforming, Launch(kernel, arguments, divide_up(tiles, per_task), scratch)]
    return launches + ([] if fused else finish_apart(op.epilogue, op.target, op.target))


def lower_gradients(op: ConvolveGradients, machine: Machine) -> list[Launch]:
    problem = _Problem.of(op.dy.shape[0], op.weights, op.geometry, machine)
    # Each slot pays for transforming its sums back, so it should have a few groups of tiles.
    worthwhile = problem.batch * problem.image_tiles // (4 * _GROUP)
    slots = min(_MAX_SLOTS, 1 << max(worthwhile, 2).bit_length() - 1)
    images = divide_up(problem.batch, slots)
    slots = divide_up(problem.batch, images)
    tiling, scratch = problem.tiling(images * problem.image_tiles)
    sums_point = _skewed(problem.inputs * problem.row(problem.outputs))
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
            turned = problem.part(op.weights, group, 0).transpose(1, 0, 2, 3)
            weights, transforming = problem.transformed(turned)
            arguments |= {**weights, "dx": problem.part(op.target, group)}
            launches += transforming
        if op.x is not None and op.weight_gradient is not None:
            partials = problem.at_taps(slots, problem.inputs, problem.outputs)
            arguments |= {"x": problem.part(op.x, group), "partials": partials}
            summing = sum_partials(problem.part(op.weight_gradient, group, 0), partials)
        launches += [Launch(kernel, arguments, slots, scratch), *summing]
    if op.target is not None and fused is None:
        launches += finish_apart(op.epilogue, op.target, op.target)
    return launches
