"""The micro-kernel inside any nest of loops: the one kernel of matmul and direct convolution.

Axes move the operands "a", "b" and "c", and these counters:
  row, column, depth   where the unit's block starts, so that the last block can be cut short
  round                how many blocks have been added into this block of C before
  pixel                which pixel of the target the block's first row is, for the epilogue
  ahead                how much of the next block of A the units before this one have prefetched
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from math import ceil, prod

import numpy as np
from numpy.typing import NDArray

from ...ir.ops import Epilogue
from ...ir.sizes import larger, smaller
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Arguments, Kernel, Launch, even_block, round_up
from ..codegen.llvm_ir import Function, Int, Pointer
from ..codegen.loop_nest import Axis, LoopNest, walking
from ..machine import Machine
from .epilogues import EpilogueSpec, finish_of
from .gemm import STREAM_WORDS, Gemm, Product, panel_vectors
from .sparse_matmul import is_sparse

_OFFSETS = ("a", "b", "c", "row", "column", "depth", "round", "pixel", "ahead")
# Multiply-adds. Less than this is not worth handing to another thread.
_TASK_WORK = 1 << 18
_FAR = 1 << 20  # floats that are unlikely to be in any cache
_TILE_VECTORS = 12  # with 16 registers

_Stream = Sequence[Int | Pointer]  # as in a Product


@dataclass(frozen=True)
class ContractKernel(Kernel):
    lanes: int
    finish: EpilogueSpec
    gives_way: bool  # to the sparse kernel

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        with code.when(~is_sparse(arguments)) if self.gives_way else nullcontext():
            self._contract(code, arguments)

    def _contract(self, code: Function, arguments: Arguments) -> None:
        with walking(code, arguments, _OFFSETS) as at:
            rows, columns, depth = (
                (arguments[f"{name}_count"] - at[name]).at_most(arguments[f"{name}_block"])
                for name in ("row", "column", "depth")
            )
            c = arguments.pointer("c") + at["c"]
            with code.when((depth > 0) & (columns > 0)):
                product = Product(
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
                    streams=self._streams(code, arguments, at, rows),
                    stream_count=arguments["stream_count"],
                )
                self._from_scratch(code, arguments, product).call(arguments.pointer("gemm"))
            if self.finish.steps:
                channels = (at["column"], at["column"] + columns)
                is_last = at["round"].equals(arguments["last_round"]) & (columns > 0)
                with code.when(is_last), code.loop(0, rows) as row:
                    start = c + (row * arguments["c_row"] - at["column"])
                    pixel = at["pixel"] + row * arguments["pixel_row"]
                    self.finish.apply_in_place(arguments, start, pixel, channels, self.lanes)

    def _streams(
        self, code: Function, given: Arguments, at: Mapping[str, Int], rows: Int
    ) -> Pointer:
        """The next blocks in depth; or else the next rows of A, and what the epilogue will read."""
        next_rows = given.pointer("a") + at["a"] + rows * given["a_row"] + at["ahead"]
        twin, depth = given.pointer("twin") + at["c"], given["depth_block"]
        lead, width, one = given["a_lead"], given["column_block"] + 15, code.integer(1)
        onwards: dict[str, _Stream] = {
            "b": (next_rows, lead, lead, code.integer(1 << 30), one),
            "a": (twin, width, given["c_row"], rows, given["twin_pace"]),
        }
        table, goes_deeper = code.stack("i64", 2 * STREAM_WORDS), given["depth_pace"] > 0
        for place, (name, block) in enumerate([("b", "column_block"), ("a", "row_block")]):
            step = given[f"{name}_step"]
            next_block = given.pointer(name) + at[name] + step * depth
            deeper: _Stream = (next_block, given[block] + 15, step, depth, given["depth_pace"])
            for word, choices in enumerate(zip(deeper, onwards[name], strict=True)):
                table[STREAM_WORDS * place + word] = goes_deeper.select(*choices)
        return table

    def _from_scratch(self, code: Function, given: Arguments, product: Product) -> Product:
        """Copies none, B's block or both, whose rows may lie far apart and evict each other.

        The count is an argument, so that a size at which copying starts to pay compiles nothing.
        """
        depth, offsets = code.integer(product.depth), given.pointer("offsets", "i64")
        a, b = (code.scratch + given[f"{name}_scratch"] for name in "ab")
        with code.loop(0, given["copies"]) as turn:
            is_a = turn > 0
            source, target = is_a.select(product.a, product.b), is_a.select(a, b)
            count = is_a.select(code.integer(product.rows), code.integer(product.columns))
            step, packed_step = (
                is_a.select(given[f"a_{name}"], given[f"b_{name}"])
                for name in ("step", "packed_step")
            )
            whole = count // self.lanes * self.lanes
            with code.loop(0, product.pairs) as pair, code.loop(0, depth) as k:
                row = source + offsets[pair * 2 + 1 - turn] + k * step
                copy = target + (pair * depth + k) * packed_step
                for start, stop, lanes in ((0, whole, self.lanes), (whole, count, 1)):
                    with code.loop(start, stop, lanes) as n:
                        (copy + n).store((row + n).load(lanes))
        has_a, has_b = given["copies"] > 1, given["copies"] > 0
        return replace(
            product,
            a=has_a.select(a, product.a),
            b=has_b.select(b, product.b),
            a_step=given["a_packed_step"],
            b_step=given["b_packed_step"],
            depth=has_b.select(depth * product.pairs, depth),
            pairs=has_b.select(code.integer(1), given["pairs"]),
        )


@dataclass(frozen=True)
class Blocked:
    """`count` rows, columns or steps of depth, of which a unit takes `block`."""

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
    switch: Mapping[str, Argument] = field(default_factory=dict)  # from `sparse.beside`
    # What a unit copies first: "b" or "ab". A needs adjacent rows, and with pairs it takes both.
    packed: str = ""
    streams: bool = False  # whether each unit's rows follow those of the one before, in memory
    deepens: bool = False  # whether the next unit takes the next steps of depth, as in packing

    def launch(self, machine: Machine) -> Launch:
        lanes = machine.lanes_for(self.columns.count)
        pairs = prod(axis.extent for axis in self.pairs)
        offsets = partial(_pair_offsets, *((x.extent, x["a"], x["b"]) for x in self.pairs))
        sizes = {"row": self.rows, "column": self.columns, "depth": self.depth}
        serial = prod(axis.extent for axis in self.serial)
        work = serial * pairs * prod(smaller(size.count, size.block) for size in sizes.values())
        walk = LoopNest([*self.parallel, *self.serial], serial * larger(1, _TASK_WORK // work))
        finish, epilogue_arguments = finish_of(self.epilogue)
        arguments: dict[str, Argument] = {
            **walk.arguments(_OFFSETS),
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
            scratch += (name in self.packed) * step * pairs * self.depth.block
        kernel = ContractKernel(lanes, finish, bool(self.switch))
        return Launch(kernel, arguments, walk.tasks, ["c"], scratch)

    def _prefetching(self, machine: Machine) -> dict[str, Argument]:
        """The tiles take a block by columns, and no processor foresees that."""
        operands = self.epilogue.operands if self.epilogue else []
        twins = [x for x in operands if x.strides == self.c.strides][:1]
        is_far = self.a.reach + self.c.size > _FAR
        deeper = len(self.packed) or 2 * (is_far and self.deepens)
        tile = _TILE_VECTORS * machine.lanes * machine.registers // 16
        tiles = self.rows.block * self.columns.block / tile
        floats = tile * self.row["a"] / self.columns.block / prod(x.extent for x in self.serial)
        return {
            "stream_count": deeper or (is_far and self.streams) * (1 + len(twins)),
            "depth_pace": ceil(self.depth.block / tiles) if deeper else 0,
            "a_lead": round_up(ceil(floats), 16),
            "twin_pace": ceil(tile / self.columns.block),
            "twin": (*twins, self.c)[0],
        }


@lru_cache(maxsize=1024)
def _pair_offsets(*loops: tuple[int, int, int]) -> NDArray[np.int64]:
    """Return the offsets in A and B for each turn of loops given as (extent, a, b)."""
    offsets = np.zeros((1, 2), np.int64)
    for extent, *strides in loops:
        offsets = (offsets[:, None] + np.outer(np.arange(extent), strides)).reshape(-1, 2)
    return offsets


def packed_blocks(rows: int, columns: int, machine: Machine) -> tuple[int, int, int]:
    """Rows, columns and depth: large enough to repay the copies, and yet in the second cache."""
    return even_block(rows, 192, 12), column_block(columns, 264, machine), 96


def column_block(columns: int, wanted: int, machine: Machine) -> int:
    """A width of whole register tiles near `wanted` that leaves the last block a full vector."""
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
