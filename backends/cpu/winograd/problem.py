"""The sizes of a Winograd convolution, and the layout of its transformed tiles and weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ...ir.expr import Constant
from ...ir.geometry import ConvGeometry, Window, divide_up
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Launch, even_block, round_up
from ..kernels.gemm import Gemm
from ..kernels.maps import assign
from ..kernels.reductions import sum_partials
from ..machine import Machine
from .kernels import Widths, WinogradWeights
from .transforms import TILES

# Matrices that are a multiple of 4 KB apart would conflict in one cache set.
_SKEW = 16
GROUP = 24  # tiles that are transformed and multiplied together


@dataclass(frozen=True)
class Transformed:
    """The weights as taps and in the Winograd domain, and the launches that compute both."""

    taps: Tensor
    points: Tensor
    launches: list[Launch]

    @property
    def arguments(self) -> dict[str, Argument]:
        return {"weights": self.points, "weights_point": self.points.shape[1]}


@dataclass(frozen=True)
class Problem:
    """The sizes of one group of a convolution."""

    window: Window
    groups: int
    batch: int
    inputs: int
    outputs: int
    machine: Machine

    @staticmethod
    def of(batch: int, weights: Tensor, geometry: ConvGeometry, machine: Machine) -> "Problem":
        inputs, outputs = weights.shape[1], weights.shape[0] // geometry.groups
        return Problem(geometry.window, geometry.groups, batch, inputs, outputs, machine)

    @property
    def lanes(self) -> int:
        """Return the vector width of the GEMMs. The rows of their matrices are padded to it."""
        return self.machine.lanes

    @property
    def widths(self) -> Widths:
        return Widths(self.lanes, *map(self.machine.lanes_for, (self.inputs, self.outputs)))

    @property
    def cuts(self) -> int:
        """Return the number of parts into which each side of the kernel is cut."""
        return divide_up(self.window.kernel[0], max(TILES))

    @property
    def kernel(self) -> int:
        """Return the side length of one part of the kernel."""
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
        """Return the arguments that both directions take, and the scratch that the tiles need."""
        group = even_block(per_task, GROUP)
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
        """Return a tensor of (count, columns, rows, *kernel), in the kernels' matrix layout."""
        shape = (count, self.row(columns), rows, self.kernel, self.kernel)
        return Tensor.dense(shape, order=(0, 3, 4, 2, 1))[:, :columns]

    def kernel_parts(self, weights: Tensor, stacked: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each part of the weights, and its view in (outputs, depth, *kernel)."""
        for number, corner in enumerate(np.ndindex(self.cuts, self.cuts)):
            part = weights[:, :, *(slice(n * self.kernel, (n + 1) * self.kernel) for n in corner)]
            place = stacked.narrow(1, number * self.inputs, self.inputs)
            yield part, place[:, :, : part.shape[2], : part.shape[3]]

    def transformed(self, weights: Tensor, transpose: bool) -> Transformed:
        """Transform the weights, as (depth, outputs) or, with `transpose`, as (outputs, depth)."""
        rows, columns = (self.outputs, self.depth) if transpose else (self.depth, self.outputs)
        taps, size = self.at_taps(1, rows, columns)[0], rows * self.row(columns)
        is_ragged = self.cuts * self.kernel > weights.shape[2]
        launches = [assign(taps, Constant(0.0))] if is_ragged else []
        stacked = taps.transpose(1, 0, 2, 3) if transpose else taps
        launches += [assign(place, part) for part, place in self.kernel_parts(weights, stacked)]
        result = Transformed(taps, Tensor.dense((self.points, skewed(size))), launches)
        per_task = 32
        arguments: dict[str, Argument] = {
            **result.arguments,
            "taps": taps,
            "size": size,
            "per_task": per_task,
        }
        tasks = divide_up(size // self.lanes, per_task)
        transform = Launch(WinogradWeights(self.kernel, self.widths), arguments, tasks, ["weights"])
        return replace(result, launches=[*launches, transform])

    def summed(self, dw: Tensor, partials: Tensor) -> list[Launch]:
        if self.cuts == 1:
            return sum_partials(dw, partials)
        sums = Tensor.dense(partials.shape[1:], order=(2, 3, 1, 0))
        copies = [assign(part, place) for part, place in self.kernel_parts(dw, sums)]
        return sum_partials(sums, partials) + copies


def skewed(size: int) -> int:
    return round_up(size, 2 * _SKEW) + _SKEW
