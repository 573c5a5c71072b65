"""GEMM, whose left side may be the patches of an image. See gemm.cuh.

Unless it is autotuned, the tile depends only on the number of columns (channels), so a new batch or
image size needs no new kernel. If that tile gives too few blocks, the depth is split (split-K) by a
rule that depends only on the shapes.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...ir.expr import Shape
from ...ir.geometry import Window, divide_up
from ...ir.ops import WRITTEN, Fusable, Matmul
from ...ir.tensor import Tensor, positions
from ..codegen.formulas import define_epilogue
from ..codegen.index_space import IndexSpace, divisor
from ..codegen.kernel import THREADS, Kernel, Launch, Pointer, Struct, indexable
from ..codegen.windows import at_least_planar

_WANTED_BLOCKS = 512  # a few for each multiprocessor of a large card
_MIN_SPLIT_DEPTH = 64
_SPLIT_ALIGNMENT = 16  # a multiple of every tile's step
_MAX_THIN_COLUMNS = 4


class Tile(NamedTuple):
    """The output sizes of a block and of each thread, and the depth done between barriers."""

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int
    step: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.thread_rows * self.thread_columns)


_NARROW = Tile(64, 32, 4, 4, 16)
_MEDIUM = Tile(64, 64, 8, 4, 16)
_WIDE = Tile(64, 128, 8, 8, 8)
TILES = (
    _NARROW,
    _MEDIUM,
    _WIDE,
    Tile(32, 32, 4, 4, 16),
    Tile(128, 32, 8, 4, 16),
    Tile(128, 128, 8, 8, 8),
)


@dataclass(frozen=True)
class Patches:
    """An image read as a matrix (output pixel, tap and channel), or as its transpose."""

    window: Window
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Gemm(Fusable):
    """For each group, left (rows, depth) times right (depth, columns).

    `right` is (groups, depth, columns). `left` is (groups, rows, depth), or with `patches` an
    image. `target` is (lines, groups * columns), and `lines` holds the line that each row goes to.
    `partials`, if the depth is split, is (splits, rows, groups * columns).
    """

    target: Tensor = field(metadata=WRITTEN)
    lines: Tensor
    left: Tensor
    right: Tensor
    patches: Patches | None = None
    partials: Tensor | None = field(default=None, metadata=WRITTEN)
    tile: Tile | None = None
    uses_tf32: bool = False

    @property
    def blocks(self) -> int:
        """Return the number of blocks for one split of the depth."""
        (groups, _, columns), rows, tile = self.right.shape, self.lines.size, self.tile
        if tile is None:
            return divide_up(rows * groups * columns, THREADS)
        return groups * divide_up(rows, tile.rows) * divide_up(columns, tile.columns)


def lower_matmul(op: Matmul) -> Gemm:
    lines = positions(op.target.shape[:1])
    return split(Gemm(op.target, lines, op.left[None], op.right[None], epilogue=op.epilogue))


def split(op: Gemm) -> Gemm:
    """Give `op` its default tile, and split its depth if it would not fill a GPU."""
    groups, depth, columns = op.right.shape
    op = replace(op, tile=_usual_tile(groups, columns))
    splits = min(_WANTED_BLOCKS // op.blocks, depth // _MIN_SPLIT_DEPTH)
    if splits <= 1:
        return op
    splits = divide_up(depth, _split_depth(depth, splits))
    return replace(op, partials=Tensor.dense((splits, op.lines.size, op.target.shape[1])))


def launches(op: Gemm) -> list[Launch]:
    return [_launch_multiply(op), _launch_finish(op)]


def _usual_tile(groups: int, columns: int) -> Tile | None:
    """Return the default tile, or None if groups are too thin for one, as in depthwise layers."""
    if groups > 1 and columns <= _MAX_THIN_COLUMNS:
        return None
    if columns <= _NARROW.columns:
        return _NARROW
    return _MEDIUM if divide_up(columns, _MEDIUM.columns) % 2 else _WIDE


def _split_depth(depth: int, splits: int) -> int:
    return divide_up(depth, splits * _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT


def _launch_multiply(op: Gemm) -> Launch:
    tile = op.tile
    headers = ["gemm.cuh", "tensor_cores.cuh"] if op.uses_tf32 else ["gemm.cuh"]
    kernel = Kernel("gemm", *headers, threads=THREADS if tile is None else tile.threads)
    splits = _declare_outputs(kernel, op)
    kernel.declare("left", _matrix(op.left) if op.patches is None else _patches(op, op.patches))
    kernel.declare("right", _matrix(op.right.transpose(0, 2, 1)))
    arguments = "(sizes, left, right, partials, store);"
    if tile is None:
        kernel.write(f"multiply_thin{arguments}")
    else:
        sums = "TensorSums" if op.uses_tf32 else "Sums"
        kernel.write(f"multiply_tiled<Tile<{', '.join(map(str, tile))}>, {sums}>{arguments}")
    return kernel.launch(op.blocks * splits)


def _launch_finish(op: Gemm) -> Launch:
    kernel = Kernel("finish_gemm", "gemm.cuh")
    _declare_outputs(kernel, op)
    kernel.write("add_partials(block, sizes, partials, store);")
    return kernel.launch_for_each(0 if op.partials is None else op.partials[0].size)


def _declare_outputs(kernel: Kernel, op: Gemm) -> int:
    """Declare `sizes`, `partials` and `store(row, channel, sum)`. Return the number of splits."""
    groups, depth, columns = op.right.shape
    splits = 1 if op.partials is None else op.partials.shape[0]
    sizes = Struct(
        "Sizes",
        groups=groups,
        rows=op.lines.size,
        columns=columns,
        depth=indexable(depth),
        splits=splits,
        split_depth=_split_depth(depth, splits),
    )
    kernel.declare("sizes", sizes)
    # With one split nothing goes through this pointer, so any address will do.
    partials = op.target if op.partials is None else op.partials
    kernel.declare("partials", Pointer(partials, writable=True))

    rows = IndexSpace.over(range(op.lines.rank), [op.lines])
    kernel.declare("rows", rows.struct())
    kernel.declare("first_line", op.lines.offset)
    kernel.declare("line_steps", rows.strides(op.lines))
    kernel.declare("target", Pointer(op.target, writable=True))
    kernel.declare("line_stride", op.target.strides[0])
    kernel.declare("channel_stride", op.target.strides[1])
    define_epilogue(kernel, op.epilogue)
    statements = [
        "const int line = first_line + line_steps.offset(rows.coordinates(row));",
        "target[line * line_stride + channel * channel_stride] = epilogue(sum, line, channel);",
    ]
    kernel.define("store", "int row, int channel, float sum", statements)
    return splits


def _matrix(view: Tensor) -> Struct:
    """Describe `view`, of shape (groups, rows or columns, depth), as a Matrix struct."""
    # The stride of an axis of size 1 is never used, and may be anything.
    group_stride, outer_stride, depth_stride = (
        stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)
    )
    return Struct(
        "Matrix",
        data=view,
        group_stride=group_stride,
        outer_stride=outer_stride,
        depth_stride=depth_stride,
        along_depth=outer_stride == 0 or 0 < abs(depth_stride) <= abs(outer_stride),
    )


def _patches(op: Gemm, patches: Patches) -> Struct:
    window, channels = at_least_planar(patches.window), op.left.shape[1]
    group_channels = channels // op.right.shape[0]
    pixels = _grid(1, window.output, tuple(-pad for pad in window.pad), window.stride)
    taps = _grid(group_channels, window.kernel, (0,) * window.rank, window.dilation)
    outer, depth = (taps, pixels) if patches.transposed else (pixels, taps)
    return Struct(
        f"Patches<{window.rank}>",
        data=op.left,
        size=window.input,
        channels=channels,
        group_channels=group_channels,
        outer_grid=outer,
        depth_grid=depth,
        along_depth=not patches.transposed,
    )


def _grid(channels: int, counts: Shape, start: Shape, step: Shape) -> Struct:
    return Struct(
        f"Grid<{len(counts)}>",
        channels=divisor(channels),
        counts=[divisor(max(count, 1)) for count in counts],  # a window may have no taps
        start=start,
        step=step,
    )
