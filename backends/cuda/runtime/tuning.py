"""Autotunes a GEMM's tile. All tiles add in the same order, so the result does not change."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from ...cache import read_entry, write_entry
from ...ir.ops import Op
from ...ir.tensor import Buffer, Tensor
from ..kernels.gemm import Gemm, launches
from ..kernels.tiles import Tile
from .device import GpuOutOfMemory

_MIN_FLOPS = 5e7
_LONGEST = 0.02  # seconds. Trying all tiles on a slower GEMM would delay the start too much.
_COPIES, _ROUNDS = 8, 4
_MAX_WASTE = 1.35  # of a tile's outputs past the edges, over those of the tile that fits best
_ENOUGH_BLOCKS = 128


class TimedBackend(Protocol):
    """What autotuning needs of the back end."""

    def describe(self) -> str: ...

    def prepare(self, ops: Sequence[Op], /) -> Callable[[], None]: ...

    def seconds(self, run: Callable[[], None], rounds: int) -> list[float]: ...


def candidates(op: Gemm) -> list[Tile]:
    """Return the tiles that are worth compiling for these shapes, the largest first."""
    areas = {tile: op.blocks(tile) * tile.area for tile in op.tiles}
    return [tile for tile, area in areas.items() if area <= _MAX_WASTE * min(areas.values())]


def with_likely_tile(op: Gemm) -> Gemm:
    """Choose without timing: the largest tile that fills a large card, or else the smallest."""
    tiles = candidates(op)
    return replace(op, tile=next((x for x in tiles if op.blocks(x) >= _ENOUGH_BLOCKS), tiles[-1]))


def with_best_tile(op: Gemm, backend: TimedBackend) -> Gemm:
    if op.flops < _MIN_FLOPS:
        return op
    op, tiles = with_likely_tile(op), candidates(op)
    trial = replace(
        op,
        target=_scratch_view(op.target),
        left=_scratch_view(op.left),
        right=_scratch_view(op.right),
        partials=None if op.partials is None else _scratch_view(op.partials),
        epilogue=None,
    )
    launch = launches(trial)[0]
    sizes = [value for value in launch.arguments if not isinstance(value, tuple)]
    facts = backend.describe(), launch.source, sizes, tiles
    name = f"tile_{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"
    if (choice := read_entry(name)) is None:
        best = op.tile
        try:
            if _seconds(trial, backend, 1, 1) < _LONGEST:
                best = min(
                    tiles, key=lambda x: _seconds(replace(trial, tile=x), backend, _COPIES, _ROUNDS)
                )
        except GpuOutOfMemory:
            return op  # A trial needs operands of its own. The net may well fit without them.
        write_entry(name, choice := bytes([tiles.index(best)]))
    return replace(op, tile=tiles[choice[0]])


def _scratch_view(view: Tensor) -> Tensor:
    """Return the same view of a new, zeroed buffer, so that a trial changes no data."""
    start = view.span.start - view.span.start % 8  # It keeps its alignment, and so its kernel.
    buffer = Buffer(max(view.span.stop - start, 1), view.buffer.dtype, persistent=True)
    return Tensor(buffer, view.shape, view.strides, view.offset - start)


def _seconds(op: Gemm, backend: TimedBackend, copies: int, rounds: int) -> float:
    return min(backend.seconds(backend.prepare([op] * copies), rounds))
