"""The micro-kernel inside any nest of loops: the one kernel of matmul and direct convolution.

Axes move the operands "a", "b" and "c", and these counters:
  row, column, depth   where the unit's block starts, so that the last block can be cut short
  round                how many blocks have been added into this block of C before
  pixel                which pixel of the target the block's first row is, for the epilogue
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from math import prod

import numpy as np

from ..ops import Epilogue
from ..tensor import Tensor
from .epilogues import Finish, finish_of
from .gemm import Gemm, Product
from .ir import Function
from .kernel import Argument, Arguments, Kernel, Launch, round_up
from .machine import Machine
from .sparse import is_sparse
from .walk import Axis, Walk, walking

_OFFSETS = ("a", "b", "c", "row", "column", "depth", "round", "pixel")
# Multiply-adds. Less than this is not worth handing to another thread.
_TASK_WORK = 1 << 18


@dataclass(frozen=True)
class ContractKernel(Kernel):
    lanes: int
    finish: Finish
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
            with code.when(depth > 0):
                Product(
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
                ).call(arguments.pointer("gemm"))
            if self.finish.steps:
                channels = (at["column"], at["column"] + columns)
                is_last = at["round"].equals(arguments["last_round"])
                with code.when(is_last), code.loop(0, rows) as row:
                    start = c + (row * arguments["c_row"] - at["column"])
                    pixel = at["pixel"] + row * arguments["pixel_row"]
                    self.finish.apply_in_place(arguments, start, pixel, channels, self.lanes)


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

    def launch(self, machine: Machine) -> Launch:
        lanes = machine.lanes_for(self.columns.count)
        offsets = np.zeros((1, 2), np.int64)
        for axis in self.pairs:
            turns = np.outer(np.arange(axis.extent), (axis["a"], axis["b"]))
            offsets = (offsets[:, None] + turns).reshape(-1, 2)
        sizes = {"row": self.rows, "column": self.columns, "depth": self.depth}
        serial = prod(axis.extent for axis in self.serial)
        work = serial * len(offsets) * prod(min(size.count, size.block) for size in sizes.values())
        walk = Walk([*self.parallel, *self.serial], serial * max(1, _TASK_WORK // work))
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
            "gemm": Gemm(lanes),
            "pairs": len(offsets),
            "offsets": offsets,
            "last_round": sum((axis.extent - 1) * axis["round"] for axis in self.serial),
        }
        return Launch(
            ContractKernel(lanes, finish, bool(self.switch)), arguments, walk.tasks, ["c"]
        )


def column_block(columns: int, wanted: int, machine: Machine) -> int:
    """A width of whole register tiles near `wanted` that leaves the last block a full vector."""
    tile = machine.lanes * (4 if machine.registers == 32 else 6)
    block = round_up(max(wanted - tile // 2, 1), tile)
    while block < columns and 0 < columns % block < machine.lanes:
        block += machine.lanes
    return min(block, columns)
