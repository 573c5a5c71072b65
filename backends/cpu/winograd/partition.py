"""Partitions Winograd's backward pass between threads.

The sums for dw are cut into slots of images by shapes alone, and a small layer has few. If that
would leave threads idle, dx gets a launch of its own, and each slot's dw is cut into blocks of
channels. That repeats some transforms, but changes no bit.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ...ir.geometry import divide_up
from ...ir.sizes import derived
from ..codegen.kernel import Argument, Launch, even_block
from .kernels import WinogradBackward
from .problem import GROUP, Problem, skewed

_MAX_SLOTS = 16


@dataclass(frozen=True)
class Partition:
    """The partition of one launch. Each task gets `images` images and the channels of `block`."""

    problem: Problem
    block: Problem
    images: int
    with_dx: bool
    with_dw: bool

    @property
    def slots(self) -> int:
        return divide_up(self.problem.batch, self.images)

    def launch(self, kernel: WinogradBackward, operands: Mapping[str, Argument]) -> Launch:
        problem, block, tiles = self.problem, self.block, self.images * self.problem.image_tiles
        inputs, outputs = (
            _starts(problem.inputs, block.inputs),
            _starts(problem.outputs, block.outputs),
        )
        assignments = np.array([*product(range(self.slots), inputs, outputs)], np.int64)
        whole, (tiling, scratch) = problem.tiling(tiles)[0], block.tiling(tiles)
        sums_point = skewed(block.depth * block.row(block.outputs))
        arguments: dict[str, Argument] = {
            **operands,
            **tiling,
            **{name: whole[name] for name in ("zeros", "x_pixel", "y_pixel")},
            "assignments": assignments,
            "with_dx": int(self.with_dx),
            "with_dw": int(self.with_dw),
            "sums_scratch": scratch,
            "sums_point": sums_point,
            "all_inputs": problem.inputs,
            "partials_row": problem.row(problem.outputs),
        }
        results = ["dx"] if self.with_dx else []
        if self.with_dw:
            results.append("partials")
            scratch += problem.points * sums_point
        return Launch(kernel, arguments, len(assignments), results, scratch)


def partition_backward(
    problem: Problem, wants_dx: bool, wants_dw: bool, threads: int
) -> list[Partition]:
    """Return the partition of each launch. The launch that computes dw comes last."""
    # Each slot pays for transforming its sums back, so it should have a few groups of tiles.
    worthwhile = problem.batch * problem.image_tiles // (4 * GROUP)
    slots = derived(_power_of_two, worthwhile, _MAX_SLOTS)
    both = Partition(problem, problem, divide_up(problem.batch, slots), wants_dx, wants_dw)
    if threads < 2 * both.slots:
        return [both]
    dx = replace(both, images=divide_up(problem.batch, threads), with_dw=False)
    dw = replace(both, block=_block(problem, threads // both.slots), with_dx=False)
    return [part for part, is_wanted in ((dx, wants_dx), (dw, wants_dw)) if is_wanted]


def _power_of_two(wanted: int, limit: int) -> int:
    """Return the largest power of two, from 2 up, that is at most `wanted` and `limit`."""
    return min(limit, 1 << max(wanted, 2).bit_length() - 1)


def _block(problem: Problem, most: int) -> Problem:
    """Return the smallest channel block that gives at most `most` blocks, preferably square."""

    def width(channels: int, count: int) -> int:
        return min(channels, even_block(channels, divide_up(channels, count), problem.lanes))

    blocks = (
        replace(problem, inputs=width(problem.inputs, n), outputs=width(problem.outputs, most // n))
        for n in range(1, most + 1)
    )
    return min(blocks, key=lambda block: (block.depth * block.outputs, block.depth + block.outputs))


def _starts(channels: int, width: int) -> list[int]:
    """Return the blocks' starts. The last one moves back to fit; overlaps store the same bits."""
    return [min(start, channels - width) for start in range(0, channels, width)]
