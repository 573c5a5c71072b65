"""The GEMM micro-kernel inside any loop nest. Both matmul and direct convolution use it.

Axes move the operands "a", "b" and "c", and these counters:
  row, column, depth   where the unit's block starts, so that the last block can be cut short
  round                how many blocks have been added into this block of C before
  pixel                which pixel of the target the block's first row is, for the epilogue
  ahead                how much of the next block of A the units before this one have prefetched
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, prod

import numpy as np
from numpy.typing import NDArray

from ...ir.ops import Epilogue
from ...ir.sizes import larger, smaller
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Arguments, Kernel, Launch, even_block, round_up
from ..codegen.llvm_ir import Function, Int, Pointer
from ..codegen.loop_nest import Axis, LoopNest, iterate_nest
from ..machine import Machine
from .epilogues import EpilogueSpec, lower_epilogue
from .gemm import PREFETCH_WORDS, Gemm, GemmCall, panel_vectors
from .sparse_matmul import is_sparse

_OFFSETS = ("a", "b", "c", "row", "column", "depth", "round", "pixel", "ahead")
# The fewest multiply-adds that are worth handing to another thread.
_TASK_WORK = 1 << 18
_FAR = 1 << 20  # floats that are unlikely to be in any cache
_TILE_VECTORS = 12  # with 16 registers

_Prefetch = Sequence[Int | Pointer]  # as in `GemmCall.prefetches`


@dataclass(frozen=True)
class ContractKernel(Kernel):
    lanes: int
    epilogue_spec: EpilogueSpec
    has_sparse_twin: bool  # whether the sparse kernel may run instead

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        with code.when(~is_sparse(arguments)) if self.has_sparse_twin else nullcontext():
            self._contract(code, arguments)

    def _contract(self, code: Function, arguments: Arguments) -> None:
        with iterate_nest(code, arguments, _OFFSETS) as at:
            rows, columns, depth = (
                (arguments[f"{name}_count"] - at[name]).at_most(arguments[f"{name}_block"])
                for name in ("row", "column", "depth")
            )
            c = arguments.pointer("c") + at["c"]
            with code.when((depth > 0) & (columns > 0)):
                call = GemmCall(
                    a=arguments.pointer("a") + at["a"],
                    b=arguments.pointer("b") + at["b"],
                    c=c,
                    rows=rows,
                    columns=columns,
                    depth=depth,
                    a_row=arguments["a_row"],
                    a_step=arguments["a_step"],
                    b_step=arguments["b_step"],
                    c_row=arguments["c_row"],
                    accumulate=at["round"],
                    pairs=arguments["pairs"],
                    offsets=arguments.pointer("offsets", "i64"),
                    prefetches=self._prefetches(code, arguments, at, rows),
                    prefetch_count=arguments["prefetch_count"],
                )
                self._from_scratch(code, arguments, call).call(arguments.pointer("gemm"))
            if self.epilogue_spec.instructions:
                channels = (at["column"], at["column"] + columns)
                is_last = at["round"].equals(arguments["last_round"]) & (columns > 0)
                with code.when(is_last), code.loop(0, rows) as row:
                    start = c + (row * arguments["c_row"] - at["column"])
                    pixel = at["pixel"] + row * arguments["pixel_row"]
                    self.epilogue_spec.apply_in_place(arguments, start, pixel, channels, self.lanes)

    def _prefetches(
        self, code: Function, args: Arguments, at: Mapping[str, Int], rows: Int
    ) -> Pointer:
        """Describe what to prefetch: the next depth blocks, or A's next rows and epilogue data."""
        next_rows = args.pointer("a") + at["a"] + rows * args["a_row"] + at["ahead"]
        twin, depth = args.pointer("twin") + at["c"], args["depth_block"]
        lead, width, one = args["a_lead"], args["column_block"] + 15, code.integer(1)
        onwards: dict[str, _Prefetch] = {
            "b": (next_rows, lead, lead, code.integer(1 << 30), one),
            "a": (twin, width, args["c_row"], rows, args["twin_pace"]),
        }
        table, goes_deeper = code.stack("i64", 2 * PREFETCH_WORDS), args["depth_pace"] > 0
        for entry, (name, block) in enumerate([("b", "column_block"), ("a", "row_block")]):
            step = args[f"{name}_step"]
            next_block = args.pointer(name) + at[name] + step * depth
            deeper: _Prefetch = (next_block, args[block] + 15, step, depth, args["depth_pace"])
            for word, choices in enumerate(zip(deeper, onwards[name], strict=True)):
                table[PREFETCH_WORDS * entry + word] = goes_deeper.select(*choices)
        return table

    def _from_scratch(self, code: Function, args: Arguments, call: GemmCall) -> GemmCall:
        """Pack no operand, B's block or both blocks into scratch, to avoid cache conflicts.

        The number of operands to pack is a run-time argument, so a new size needs no new kernel.
        """
        depth, offsets = code.integer(call.depth), args.pointer("offsets", "i64")
        a, b = (code.scratch + args[f"{name}_scratch"] for name in "ab")
        with code.loop(0, args["copies"]) as copy_index:
            is_a = copy_index > 0
            source, target = is_a.select(call.a, call.b), is_a.select(a, b)
            count = is_a.select(code.integer(call.rows), code.integer(call.columns))
            step, packed_step = (
                is_a.select(args[f"a_{name}"], args[f"b_{name}"])
                for name in ("step", "packed_step")
            )
            whole = count // self.lanes * self.lanes
            with code.loop(0, call.pairs) as pair, code.loop(0, depth) as k:
                row = source + offsets[pair * 2 + 1 - copy_index] + k * step
                copy = target + (pair * depth + k) * packed_step
                for start, stop, lanes in ((0, whole, self.lanes), (whole, count, 1)):
                    with code.loop(start, stop, lanes) as n:
                        (copy + n).store((row + n).load(lanes))
        has_a, has_b = args["copies"] > 1, args["copies"] > 0
        return replace(
            call,
            a=has_a.select(a, call.a),
            b=has_b.select(b, call.b),
            a_step=args["a_packed_step"],
            b_step=args["b_packed_step"],
            depth=has_b.select(depth * call.pairs, depth),
            pairs=has_b.select(code.integer(1), args["pairs"]),
        )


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
    epilogue: Epilogue | None = None
    switch: Mapping[str, Argument] = field(default_factory=dict)  # from `sparse_matmul.try_sparse`
    # The operands that a unit packs first: "b" or "ab". Packing A needs adjacent rows, and with
    # pairs both must be packed.
    packed: str = ""
    rows_follow: bool = False  # whether each unit's rows follow those of the one before, in memory
    deepens: bool = False  # whether the next unit takes the next steps of depth, as in packing

    def launch(self, machine: Machine) -> Launch:
        lanes = machine.lanes_for(self.columns.count)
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
            "gemm": Gemm(lanes),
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
                scratch += step * pairs * self.depth.block
        kernel = ContractKernel(lanes, epilogue_spec, bool(self.switch))
        return Launch(kernel, arguments, nest.tasks, ["c"], scratch)

    def _prefetching(self, machine: Machine) -> dict[str, Argument]:
        """Return the prefetch arguments. Hardware cannot predict reads of a block by columns."""
        operands = self.epilogue.operands if self.epilogue else []
        twins = [x for x in operands if x.strides == self.c.strides][:1]
        is_far = self.a.reach + self.c.size > _FAR
        deeper = len(self.packed) or (2 if is_far and self.deepens else 0)
        onwards = 1 + len(twins) if is_far and self.rows_follow else 0
        tile = _TILE_VECTORS * machine.lanes * machine.registers // 16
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


def packed_blocks(rows: int, columns: int, machine: Machine) -> tuple[int, int, int]:
    """Return block rows, columns and depth that amortise packing and still fit in L2."""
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
