"""Turns a list of launches into the table of jobs that the thread pool runs.

Each launch is encoded once, as words that still lack addresses and symbolic sizes. Filling those in
for a whole list takes a few NumPy calls, which is what makes a new input size cheap.
"""

from collections.abc import Sequence
from ctypes import c_float, c_uint32
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend import Binding
from ...ir.loop import Loop
from ...ir.ops import Op
from ...ir.sizes import Size, SizeTrace, concrete, derived
from ...ir.tensor import Buffer, DType, Tensor
from ..codegen.kernel import Kernel, Launch
from .compiler import Compiler

Words = NDArray[np.int64]

# A launch's words are this header, its arguments, and then the tables that it gave as tuples.
_KERNEL, _BLOCK, _TASKS, _SCRATCH, _HEADER = range(5)
# What is added to a word: nothing, or the address of a buffer, of a table or of the launch's words.
_NOTHING, _BUFFER, _TABLE, _OWN = range(4)
_ITEM_SIZES = {DType.BYTE: 1, DType.BFLOAT16: 2}


class Jobs(NamedTuple):
    table: Words  # for each launch: its kernel, its block of arguments, its tasks
    scratch: int
    most_tasks: int
    arrays: Sequence[Any]  # The table holds bare addresses, so these must be kept alive.


@dataclass(frozen=True)
class _Encoded:
    columns: Words  # for each word: a number, the node of a size to add, and what else to add
    buffers: list[Buffer]
    tables: list[Any]


class _Joined:
    """The encodings of consecutive launches as one. A slot is the index of a word."""

    def __init__(self, launches: Sequence[Launch], compiler: Compiler) -> None:
        encoded = [_encoded(launch, compiler) for launch in launches]
        self.others = list(launches[1:])
        columns = np.concatenate([each.columns for each in encoded], axis=1)
        self.numbers, self.nodes, kinds = columns[0].copy(), columns[1].astype(np.intp), columns[2]
        self.buffers = [buffer for each in encoded for buffer in each.buffers]
        self.tables = [table for each in encoded for table in each.tables]
        self.buffer_slots, self.table_slots, self.own_slots = (
            np.flatnonzero(kinds == kind) for kind in (_BUFFER, _TABLE, _OWN)
        )
        lengths = np.array([each.columns.shape[1] for each in encoded])
        starts = np.cumsum(lengths) - lengths
        self.numbers[self.own_slots] += 8 * np.repeat(starts, lengths)[self.own_slots]
        self.header_slots = starts[:, None] + np.arange(_HEADER)


class Linker:
    def __init__(self, compiler: Compiler, binding: Binding) -> None:
        self._compiler = compiler
        self._trace = binding.sizes or SizeTrace()
        start = binding.workspace.ctypes.data
        self._addresses = {buffer: start + offset for buffer, offset in binding.offsets.items()}
        self._addresses |= {buffer: x.ctypes.data for buffer, x in binding.memory.items()}
        self._arrays: list[Any] = [binding.workspace, *binding.memory.values()]

    def jobs(self, ops: Sequence[Op]) -> Jobs:
        headers: list[Words] = []
        for is_loop, group in groupby(ops, lambda op: type(op) is Loop):
            some: list[Any] = list(group)
            headers += map(self._loop, some) if is_loop else [self._words(some)[1]]
        table = np.concatenate(headers)
        most_tasks, scratch = table[:, _TASKS:].max(axis=0).tolist()
        return Jobs(
            np.ascontiguousarray(table[:, :_SCRATCH]), scratch, most_tasks, (ops, self._arrays)
        )

    def _words(self, launches: Sequence[Launch]) -> tuple[Words, Words]:
        """Return all the words of the launches, and a copy of each one's header."""
        joined = _joined(launches, self._compiler)
        tables = [table_array(table) for table in joined.tables]
        words = joined.numbers + self._trace.integers()[joined.nodes]
        words[joined.buffer_slots] += np.array(
            [self._addresses[x] for x in joined.buffers], np.int64
        )
        words[joined.table_slots] += np.array([table.ctypes.data for table in tables], np.int64)
        words[joined.own_slots] += words.ctypes.data
        self._arrays += [words, *tables]
        return words, words[joined.header_slots]

    def _loop(self, loop: Loop) -> Words:
        """Each step has its own copy of the body's words, in which only the frames have moved."""
        body: Sequence[Any] = loop.body
        strides = {}
        for loop_slice in loop.slices:
            rows, size = concrete(loop_slice.rows), _item_size(loop_slice.rows)
            self._addresses[loop_slice.row.buffer] = (
                self._addresses[rows.buffer] + rows[0].lowest * size
            )
            strides[loop_slice.row.buffer] = rows.strides[0] * size
        first, headers = self._words(body)
        joined, moves = _joined(body, self._compiler), np.zeros_like(first)
        moves[joined.buffer_slots] = [strides.get(buffer, 0) for buffer in joined.buffers]
        steps = np.arange(concrete(loop.steps))[:, None]
        self._arrays.append(blocks := first + steps * moves)
        table = np.tile(headers, (len(steps), 1))
        shifts = blocks.ctypes.data - first.ctypes.data + steps * first.nbytes
        table[:, _BLOCK] = (headers[:, _BLOCK] + shifts).ravel()
        return table


def table_array(table: Any) -> NDArray[Any]:
    array: NDArray[Any] = concrete(table)() if isinstance(table, partial) else table
    return array


def _joined(launches: Sequence[Launch], compiler: Compiler) -> _Joined:
    """The first launch keeps the latest few, since new sizes mostly come with the same launches."""
    recent: list[_Joined] = launches[0].__dict__.setdefault("joined", [])
    others = list(launches[1:])
    if (joined := next((each for each in recent if each.others == others), None)) is None:
        joined = _Joined(launches, compiler)
        recent[:] = [joined, *recent[:3]]
    return joined


def _encoded(launch: Launch, compiler: Compiler) -> _Encoded:
    """The result is kept on the launch, which belongs to one back end."""
    if (encoded := launch.__dict__.get("encoded")) is None:
        encoded = launch.__dict__["encoded"] = _encode(launch, compiler)
    return encoded


def _encode(launch: Launch, compiler: Compiler) -> _Encoded:
    bfloat16 = [
        name
        for name, argument in launch.arguments.items()
        if type(argument) is Tensor and argument.buffer.dtype is DType.BFLOAT16
    ]
    address = compiler.address(launch.kernel, [*launch.arguments], bfloat16)
    values: list[Any] = [address, 8 * _HEADER, launch.tasks, launch.scratch]
    kinds = [_NOTHING, _OWN, _NOTHING, _NOTHING]
    inline: list[int] = []
    buffers, tables = list[Buffer](), list[Any]()
    for argument in launch.arguments.values():
        value: Any = argument
        kind = _NOTHING
        if type(argument) is int:
            pass
        elif isinstance(argument, Tensor):
            value, kind = argument.offset * _item_size(argument), _BUFFER
            buffers.append(argument.buffer)
        elif isinstance(argument, tuple):
            value, kind = 8 * (_HEADER + len(launch.arguments) + len(inline)), _OWN
            inline += argument
        elif isinstance(argument, Kernel):
            value = compiler.address(argument)
        elif isinstance(argument, np.ndarray | partial):
            value, kind = 0, _TABLE
            tables.append(argument)
        elif isinstance(concrete(argument), float):
            value = derived(_float_bits, argument, 0)
        values.append(value)
        kinds.append(kind)
    values += inline
    kinds += [_NOTHING] * len(inline)
    numbers = [0 if type(value) is Size else value for value in values]
    nodes = [value.node if type(value) is Size else 0 for value in values]
    return _Encoded(np.array([numbers, nodes, kinds], np.int64), buffers, tables)


def _item_size(tensor: Tensor) -> int:
    return _ITEM_SIZES.get(tensor.buffer.dtype, 4)


def _float_bits(value: float, _: object) -> int:
    """Return the bits of the nearest float32, which is infinite if the value is too large."""
    return c_uint32.from_buffer(c_float(value)).value
