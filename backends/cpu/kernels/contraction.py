"""The GEMM micro-kernel inside any loop nest. Both matmul and direct convolution use it.

Axes move the operands "a", "b" and "c", and these counters:
  row, column, depth   where the unit's block starts, so that the last block can be cut short
  round                how many blocks have been added into this block of C before
  pixel                which pixel of the target the block's first row is, for the epilogue
  group                the target's channel that is column 0, for the epilogue
  ahead                how much of the next block of A the units before this one have prefetched

In bfloat16, strides and depths still count elements. An operand that is not packed here must have
each two steps of depth side by side already. Sums for a C in bfloat16 are kept in scratch.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from math import ceil, prod

import numpy as np
from numpy.typing import NDArray

from ...ir.geometry import divide_up
from ...ir.ops import Epilogue
from ...ir.sizes import larger, smaller
from ...ir.tensor import DType, Tensor
from ..codegen.kernel import Argument, Arguments, Kernel, Launch, even_block, round_up
from ..codegen.llvm_ir import Function, Index, Int, Pointer, Value
from ..codegen.loop_nest import Axis, LoopNest, iterate_nest
from ..machine import Machine
from .epilogues import EpilogueSpec, lower_epilogue
from .gemm import MAX_ROWS, PREFETCH_WORDS, Gemm, GemmCall, panel_vectors
from .gemv import Gemv
from .packing import packed, packed_in_pairs
from .sparse_matmul import is_sparse

_OFFSETS = ("a", "b", "c", "row", "column", "depth", "round", "pixel", "group", "ahead")
# The fewest multiply-adds that are worth handing to another thread.
_TASK_WORK = 1 << 18
_FAR = 1 << 20  # floats that are unlikely to be in any cache
_TILE_VECTORS = 12  # with 16 registers


@dataclass(frozen=True)
class ContractKernel(Kernel):
    lanes: int
    epilogue_spec: EpilogueSpec
    has_sparse_twin: bool  # whether the sparse kernel may run instead
    is_bfloat16: bool

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        with code.when(~is_sparse(arguments)) if self.has_sparse_twin else nullcontext():
            self._contract(code, arguments, machine)

    def _contract(self, code: Function, args: Arguments, machine: Machine) -> None:
        with iterate_nest(code, args, _OFFSETS) as at:
            rows, columns, depth = (
                (args[f"{name}_count"] - at[name]).at_most(args[f"{name}_block"])
                for name in ("row", "column", "depth")
            )
            c, is_rounded = args.pointer("c") + at["c"], "c" in args.bfloat16
            sums = code.scratch + args["c_scratch"] if is_rounded else c
            sums_row = args["c_packed_step" if is_rounded else "c_row"]
            with code.when((depth > 0) & (columns > 0)):
                prefetches, prefetch_count = _prefetches(args, at, rows)
                call = GemmCall(
                    a=args.pointer("a") + at["a"],
                    b=args.pointer("b") + at["b"],
                    c=sums,
                    rows=rows,
                    columns=columns,
                    depth=depth,
                    a_row=args["a_row"],
                    a_step=args["a_step"],
                    b_step=args["b_step"],
                    c_row=sums_row,
                    accumulate=at["round"],
                    pairs=args["pairs"],
                    offsets=args.pointer("offsets", "i64"),
                    prefetches=prefetches,
                    prefetch_count=prefetch_count,
                )
                if self.is_bfloat16:
                    call = packed_in_pairs(args, call, machine.lanes)
                else:
                    call = packed(args, call, self.lanes)
                call.call(args.pointer("gemm"))
            if self.epilogue_spec.instructions or is_rounded:
                first = at["group"] + at["column"]
                is_last = at["round"].equals(args["last_round"]) & (columns > 0)
                with code.when(is_last), code.loop(0, rows) as row:
                    self.epilogue_spec.apply_to_pixel(
                        args,
                        sums + (row * sums_row - first),
                        c + (row * args["c_row"] - first),
                        args["first_pixel"] + at["pixel"] + row * args["pixel_row"],
                        (first, first + columns),
                        self.lanes,
                    )


def _prefetches(args: Arguments, at: Mapping[str, Int], rows: Int) -> tuple[Pointer, Int]:
    """Return the table and the count of `GemmCall.prefetches`.

    They are the next depth blocks, or else A's next rows and the epilogue's data. A C that the
    micro-kernel does not write itself comes first.
    """
    code, depth, width = rows.code, args["depth_block"], args["column_block"] + 15

    def entry(name: str, offset: Int, length: Int, stride: Int, *pacing: Index) -> list[Value]:
        start = args.pointer(name) + offset
        size = start.item_size
        return [start, length * size, stride * size, *map(code.integer, pacing)]

    def like_c(name: str) -> list[Value]:
        return entry(name, at["c"], width, args["c_row"], rows, args["twin_pace"])

    next_rows, lead = at["a"] + rows * args["a_row"] + at["ahead"], args["a_lead"]
    onwards = {"b": entry("a", next_rows, lead, lead, 1 << 30, 1), "a": like_c("twin")}
    entries = [like_c("c")] if "c" in args.bfloat16 else []
    count = args["prefetch_count"]
    count = (count > 0).select(count + len(entries), count)
    for name, block in (("b", "column_block"), ("a", "row_block")):
        step, pace = args[f"{name}_step"], args["depth_pace"]
        deeper = entry(name, at[name] + step * depth, args[block] + 15, step, depth, pace)
        entries.append(list(map((pace > 0).select, deeper, onwards[name])))
    table = code.stack("i64", len(entries) * PREFETCH_WORDS)
    for slot, word in enumerate(chain(*entries)):
        table[slot] = word
    return table, count


@dataclass(frozen=True)
class Blocked:
    """An extent of `count` rows, columns or depth steps, of which a unit takes `block`."""

    count: int
    block: int


@dataclass(frozen=True, kw_only=True)
class Contraction:
    a: Tensor
    b: Tensor
    c: Tensor
    parallel: Sequence[Axis]  # loops that touch different parts of C
    serial: Sequence[Axis] = ()  # loops inside those, which one task runs in order
    pairs: Sequence[Axis] = ()  # loops that the micro-kernel sums over
    row: Axis  # the strides of one row and of one step of depth
    step: Axis
    rows: Blocked
    columns: Blocked
    depth: Blocked
    operand_type: DType = DType.REAL
    epilogue: Epilogue | None = None
    first_pixel: int = 0  # of `c`, among the pixels that the epilogue numbers
    switch: Mapping[str, Argument] = field(default_factory=dict)  # from `sparse_matmul.try_sparse`
    # The operands that a unit packs first: "b" or "ab". Packing A needs adjacent rows, and with
    # pairs both must be packed.
    packed: str = ""
    rows_follow: bool = False  # whether each unit's rows follow those of the one before, in memory
    deepens: bool = False  # whether the next unit takes the next steps of depth, as in packing
    streams_b: bool = False  # the same, but only for B
    is_gemv: bool = False  # whether a unit has one column, and operands that `Gemv` takes

    def launch(self, machine: Machine) -> Launch:
        lanes = 1 if self.is_gemv else machine.lanes_for(self.columns.count)
        is_bfloat16 = self.operand_type is DType.BFLOAT16
        pairs = prod(axis.extent for axis in self.pairs)
        loops = [(axis.extent, axis["a"], axis["b"]) for axis in self.pairs]
        # A table whose very length is symbolic has to wait for the sizes.
        offsets = _pair_offsets(*loops) if type(pairs) is int else partial(_pair_table, *loops)
        sizes = {"row": self.rows, "column": self.columns, "depth": self.depth}
        serial = prod(axis.extent for axis in self.serial)
        work = serial * pairs * prod(smaller(size.count, size.block) for size in sizes.values())
        nest = LoopNest([*self.parallel, *self.serial], serial * larger(1, _TASK_WORK // work))
        epilogue_spec, epilogue_arguments = lower_epilogue(self.epilogue)
        arguments: dict[str, Argument] = {
            **nest.arguments(_OFFSETS),
            **{f"{name}_count": size.count for name, size in sizes.items()},
            **{f"{name}_block": size.block for name, size in sizes.items()},
            **{f"{name}_row": self.row[name] for name in ("a", "c", "pixel")},
            **{f"{name}_step": self.step[name] for name in ("a", "b")},
            **epilogue_arguments,
            **self.switch,
            "a": self.a,
            "b": self.b,
            "c": self.c,
            **self._prefetching(machine),
            "gemm": Gemv(is_bfloat16) if self.is_gemv else Gemm(lanes, is_bfloat16),
            "first_pixel": self.first_pixel,
            "copies": len(self.packed),
            "pairs": pairs,
            "offsets": offsets,
            "last_round": sum((axis.extent - 1) * axis["round"] for axis in self.serial),
        }
        scratch = 0
        for name, size in (("a", self.rows), ("b", self.columns)):
            step = round_up(size.block, 32) + 16 if name in self.packed else self.step[name]
            arguments |= {f"{name}_scratch": scratch, f"{name}_packed_step": step}
            if name in self.packed:
                scratch += step * pairs * divide_up(self.depth.block, per_word(self.operand_type))
        if self.c.buffer.dtype is DType.BFLOAT16:
            step = round_up(self.columns.block, 16)
            arguments |= {"c_scratch": scratch, "c_packed_step": step}
            scratch += step * self.rows.block
        kernel = ContractKernel(lanes, epilogue_spec, bool(self.switch), is_bfloat16)
        return Launch(kernel, arguments, nest.tasks, ["c"], scratch)

    def _prefetching(self, machine: Machine) -> dict[str, Argument]:
        """Return the prefetch arguments. Hardware cannot predict reads of a block by columns."""
        operands = self.epilogue.operands if self.epilogue else []
        twins = [x for x in operands if x.strides == self.c.strides][:1]
        is_far = self.a.reach + self.c.size > _FAR
        deeper = len(self.packed) or (2 if is_far and self.deepens else int(self.streams_b))
        onwards = 1 + len(twins) if is_far and self.rows_follow else 0
        tile = _TILE_VECTORS * machine.lanes * machine.registers // 16
        tile = smaller(tile, MAX_ROWS * self.columns.block)
        tiles = self.rows.block * self.columns.block / tile
        floats = tile * self.row["a"] / self.columns.block / prod(x.extent for x in self.serial)
        return {
            "prefetch_count": deeper or onwards,
            "depth_pace": ceil(self.depth.block / tiles) if deeper else 0,
            "a_lead": round_up(ceil(floats), 16),
            "twin_pace": ceil(tile / self.columns.block),
            "twin": (*twins, self.c)[0],
        }


def _pair_offsets(*loops: tuple[int, int, int]) -> tuple[int, ...]:
    """Return the offsets in A and B for each iteration of loops given as (extent, a, b)."""
    pairs = [(0, 0)]
    for extent, a_stride, b_stride in loops:
        pairs = [(a + n * a_stride, b + n * b_stride) for a, b in pairs for n in range(extent)]
    return tuple(offset for pair in pairs for offset in pair)


def _pair_table(*loops: tuple[int, int, int]) -> NDArray[np.int64]:
    return np.array(_pair_offsets(*loops), np.int64)


def per_word(operand_type: DType) -> int:
    """Return how many steps of depth one instruction of the micro-kernel takes."""
    return 2 if operand_type is DType.BFLOAT16 else 1


def packed_blocks(rows: int, columns: int, machine: Machine) -> tuple[int, int, int]:
    """Return the rows, columns and words of depth of a block that repays packing and fits L2."""
    return even_block(rows, 192, 12), column_block(columns, 264, machine), 96


def column_block(columns: int, wanted: int, machine: Machine) -> int:
    """Return a width of whole register tiles near `wanted`, leaving the last block a vector."""
    tile = machine.lanes * (4 if machine.registers == 32 else 6)
    block = round_up(wanted - tile // 2, tile) if wanted > tile // 2 else tile // 2
    block = smaller(
        block, even_block(columns, block, tile // 2 if block <= 2 * tile else machine.lanes)
    )
    return _leaving_a_vector(columns, block, machine)


def panel_width(columns: int, machine: Machine) -> int:
    return _leaving_a_vector(columns, panel_vectors(machine) * machine.lanes, machine)


def _leaving_a_vector(columns: int, block: int, machine: Machine) -> int:
    while block < columns and 0 < columns % block < machine.lanes:
        block += machine.lanes
    return min(block, columns)
