"""GEMM, either side of which may be the patches of an image. See gemm.cuh.

Unless it is tuned, the tile depends only on the channels, so a new batch or image size needs no new
kernel. If there are too few outputs to fill a GPU, the depth is split (split-K) by a rule that
depends only on the shapes.
"""

from dataclasses import dataclass, field, replace

from ...ir.geometry import divide_up
from ...ir.ops import WRITTEN, Map, Matmul, Op
from ...ir.tensor import DType, Tensor, positions
from ..codegen.formulas import epilogue_lanes
from ..codegen.index_space import divisor, power_of_two
from ..codegen.kernel import THREADS, Kernel, Launch, Pointer, Struct, Unused, indexable
from .outputs import RowProduct
from .sources import Layout, Matrix, Source
from .tiles import MEDIUM, NARROW, TILES, WIDE, Method, Tile

# Partial sums cost bandwidth. So short splits are made only until each multiprocessor of a large
# card has one medium tile, and beyond that only long ones. These are pairs of blocks and depth.
_SPLIT_RULES = ((128, 64), (1024, 1536))
_SPLIT_ALIGNMENT = 32  # a multiple of every step
SPLITS_FOR_EACH_THREAD = 16
"""A thread adds at most this many partial sums in order. Those of several threads form a tree."""
_MAX_MEMBERS = 32

_HEADERS = ("sources.cuh", "panels.cuh", "output.cuh", "gemm.cuh")


@dataclass(frozen=True, eq=False)
class Gemm(RowProduct):
    """For each group, `left` (rows, depth) times the transpose of `right` (columns, depth).

    Attributes:
        sources: How the two tensors are read as those matrices. Both have one element type.
        partials: If the depth is split, (splits, groups, rows, columns).
        finishes: Whether it adds those up itself.
    """

    left: Tensor
    right: Tensor
    depth: int
    method: Method
    sources: tuple[Source, Source] = (Matrix(), Matrix())
    partials: Tensor | None = field(default=None, metadata=WRITTEN)
    tile: Tile = MEDIUM
    finishes: bool = True

    @property
    def splits(self) -> int:
        return 1 if self.partials is None else self.partials.shape[0]

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.sources[0].layout(self.left), self.sources[1].layout(self.right)

    @property
    def flops(self) -> int:
        return 2 * self.target.shape[0] * self.lines.size * self.target.shape[2] * self.depth

    @property
    def tiles(self) -> list[Tile]:
        """Return the possible tiles. A large one lacks the registers to copy single elements."""
        is_wide = all(layout.is_wide for layout in self.layouts)
        return [tile for tile in TILES if is_wide or not tile.is_large]

    def blocks(self, tile: Tile) -> int:
        groups, _, columns = self.target.shape
        return self.splits * groups * tile.covering(self.lines.size, columns)


def lower_matmul(op: Matmul, method: Method) -> list[Op]:
    copies, (left, right) = in_one_type(op.left, op.right.transpose())
    lines, depth = positions(op.target.shape[:1]), left.shape[1]
    product = Gemm(op.target[None], lines, left[None], right[None], depth, method)
    return [*copies, split(replace(product, epilogue=op.epilogue))]


def in_one_type(*factors: Tensor) -> tuple[list[Op], list[Tensor]]:
    """If a factor is bfloat16, round the others to it. Return the copies, and all factors."""
    if all(factor.buffer.dtype is DType.REAL for factor in factors):
        return [], list(factors)
    rounded = [
        x if x.buffer.dtype is DType.BFLOAT16 else Tensor.dense(x.shape, DType.BFLOAT16, x.order)
        for x in factors
    ]
    pairs = zip(rounded, factors, strict=True)
    return [Map((new,), (old,)) for new, old in pairs if new is not old], rounded


def split(op: Gemm) -> Gemm:
    """Give `op` its default tile, and split its depth if it would not fill a GPU."""
    (groups, _, columns), blocks = op.target.shape, op.blocks(MEDIUM)
    is_wide = divide_up(columns, MEDIUM.columns) % 2 == 0 and WIDE in op.tiles
    op = replace(op, tile=NARROW if columns <= NARROW.columns else WIDE if is_wide else MEDIUM)
    splits = max(min(wanted // blocks, op.depth // least) for wanted, least in _SPLIT_RULES)
    if splits <= 1:
        return op
    splits = divide_up(op.depth, _split_depth(op.depth, splits))
    return replace(op, partials=Tensor.dense((splits, groups, op.lines.size, columns)))


def launches(op: Gemm) -> list[Launch]:
    return [_launch_multiply(op), _launch_finish(op)]


def _split_depth(depth: int, splits: int) -> int:
    return divide_up(depth, splits * _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT


def _lanes(op: Gemm) -> int:
    return epilogue_lanes(op.target.shape[2], op.epilogue, op.target)


def _partials(op: Gemm, writable: bool) -> Pointer | Unused:
    if op.partials is None:
        return Unused(DType.REAL, writable)
    return Pointer(op.partials, writable, lanes=_lanes(op))


def _launch_multiply(op: Gemm) -> Launch:
    headers = [*_HEADERS, "tensor_cores.cuh"] if op.method is Method.TENSOR_CORES else _HEADERS
    kernel, lanes = Kernel("gemm", *headers, threads=op.tile.threads(op.method)), _lanes(op)
    sizes = Struct(
        "Sizes",
        groups=op.target.shape[0],
        rows=op.lines.size,
        columns=op.target.shape[2],
        depth=indexable(op.depth),
        splits=op.splits,
        split_depth=_split_depth(op.depth, op.splits),
    )
    kernel.declare("sizes", sizes)
    kernel.declare("left", op.sources[0].struct(op.left))
    kernel.declare("right", op.sources[1].struct(op.right))
    kernel.declare("partials", _partials(op, writable=True))
    op.declare_output(kernel, lanes)
    tile = f"Tile<{', '.join(map(str, (*op.tile, *op.tile.warp(op.method))))}>"
    options = ", ".join(map(str, (tile, op.method.value, *op.layouts, lanes)))
    kernel.write(f"multiply_tiled<{options}>(sizes, left, right, partials, output, epilogue);")
    return kernel.launch(op.blocks(op.tile))


def _launch_finish(op: Gemm) -> Launch:
    kernel, lanes = Kernel("finish_gemm", "tree.cuh", "output.cuh", "split_k.cuh"), _lanes(op)
    members = min(power_of_two(divide_up(op.splits, SPLITS_FOR_EACH_THREAD)), _MAX_MEMBERS)
    size = op.partials[0].size if op.partials is not None and op.finishes else 0
    splits = Struct(
        "Splits",
        count=op.splits,
        size=size,
        members=members,
        columns=divisor(op.target.shape[2]),
        rows=divisor(op.lines.size),
    )
    kernel.declare("splits", splits)
    kernel.declare("partials", _partials(op, writable=False))
    op.declare_output(kernel, lanes)
    kernel.write(f"add_partials<{lanes}>(block, splits, partials, output, epilogue);")
    return kernel.launch(divide_up(size // lanes, THREADS // members))
