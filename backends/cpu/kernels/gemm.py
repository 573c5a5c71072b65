"""The GEMM micro-kernel under direct convolution, Winograd convolution and matmul.

    C[m, n] (+)= the sum over `pairs` and over k < depth of A[pair + m, k] * B[pair + k, n]

An element of A is broadcast, so A may have any strides and is never packed; rows of B and C are
vectors. A table of offsets for each pair stands in for im2col. Everything is a run-time argument,
so this is compiled once for each vector width.

In bfloat16, a step of depth is a word that holds two elements, and B's columns are words too.
"""

from dataclasses import dataclass, fields, replace

from ..codegen.bfloat16 import dot_add
from ..codegen.kernel import Arguments, Kernel
from ..codegen.llvm_ir import BFLOAT16, Function, Index, Int, Pointer, Variable, Vector
from ..machine import Machine

# More rows would run out of address registers.
MAX_ROWS = 8
_LINE = 64  # bytes
PREFETCH_WORDS = 5


@dataclass(frozen=True, kw_only=True)
class GemmCall:
    """The arguments of one call of the micro-kernel. The columns must fill at least one vector."""

    a: Pointer
    b: Pointer
    c: Pointer
    rows: Index
    columns: Index
    depth: Index
    a_row: Index
    a_step: Index
    b_step: Index
    c_row: Index
    accumulate: Index = 0
    pairs: Index = 1
    offsets: Pointer | None = None  # (A, B) for each pair
    # A table of ranges to prefetch, each (address, length, stride, count, pace) in bytes. Every
    # tile prefetches `pace` more of the `count` ranges, and its own part of C.
    prefetches: Pointer | None = None
    prefetch_count: Index = 0

    def call(self, gemm: Pointer) -> None:
        code = gemm.code
        block = code.stack("i64", len(ARGUMENT_NAMES) + 2)
        no_offsets = block + len(ARGUMENT_NAMES)
        no_offsets[0] = no_offsets[1] = 0
        for slot, entry in enumerate(fields(self)):
            value = getattr(self, entry.name)
            block[slot] = no_offsets if value is None else value
        code.call(gemm, block, 0, code.scratch)


# The tiles read their position from the same argument block, after the caller's arguments.
_POSITION = ("row", "column", "last_vector")
ARGUMENT_NAMES = (*(entry.name for entry in fields(GemmCall)), *_POSITION)


def panel_vectors(machine: Machine) -> int:
    return 4 if machine.registers == 32 else 3


@dataclass(frozen=True)
class Gemm(Kernel):
    lanes: int
    is_bfloat16: bool = False

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        arguments = Arguments(code, ARGUMENT_NAMES)
        widest, columns = panel_vectors(machine), arguments["columns"]
        column = Variable(code.integer(0))
        with code.repeat() as again:
            # The last two panels share what is left, so the one whose last vector overlaps is
            # never a single vector: both copies of a column must be computed in the same tile.
            left = (columns - column.value + (self.lanes - 1)) // self.lanes
            vectors = (left > widest).select((left // 2).at_most(widest), left)
            end = (column.value + vectors * self.lanes).at_most(columns)
            code.block[ARGUMENT_NAMES.index("column")] = column.value
            code.block[ARGUMENT_NAMES.index("last_vector")] = end - self.lanes - column.value
            for width in range(1, widest + 1):
                with code.when(vectors.equals(width)):
                    self._panel(code, arguments["rows"], width, machine)
            column.value = end
            again.value = end < columns

    def _panel(self, code: Function, rows: Int, vectors: int, machine: Machine) -> None:
        spare = 1 if machine.is_x86 else 4
        tallest = min(MAX_ROWS, (machine.registers - vectors - spare) // vectors)
        tiles = {height: self._tile(code, height, vectors) for height in range(1, tallest + 1)}
        row = Variable(code.integer(0))
        with code.repeat() as again:
            # Rows are balanced likewise: 4 + 4 keeps more multipliers busy than 6 + 2.
            left = rows - row.value
            height = (left > tallest).select((left // 2).at_most(tallest), left)
            count = ((left - tallest) // tallest).at_least(1)
            count = (left > 2 * tallest).select(count, code.integer(1))
            code.block[ARGUMENT_NAMES.index("row")] = row.value
            for size, tile in tiles.items():
                with code.when(height.equals(size)):
                    code.call(tile, code.block, count, code.scratch)
            row.value += height * count
            again.value = row.value < rows

    def _prefetch(self, code: Function, args: Arguments) -> None:
        with code.loop(0, args["prefetch_count"]) as number:
            entry = args.pointer("prefetches", "i64") + number * PREFETCH_WORDS
            with code.loop(0, entry[4].at_most(entry[3])):
                start = entry[0].as_pointer("i8")
                entry[0], entry[3] = start + entry[2], entry[3] - 1
                with code.loop(0, entry[1], _LINE) as offset:
                    (start + offset).prefetch()

    def _words(self, elements: Pointer) -> Pointer:
        return replace(elements, element="i32") if self.is_bfloat16 else elements

    def _tile(self, caller: Function, height: int, vectors: int) -> Function:
        """Return a function that computes `task` register tiles, one below the other."""
        code = caller.module.add_function()
        args = Arguments(code, ARGUMENT_NAMES)
        element, per_word = (BFLOAT16, 2) if self.is_bfloat16 else ("float", 1)
        add_product = dot_add if self.is_bfloat16 else Vector.multiply_add
        starts: list[Index] = [vector * self.lanes for vector in range(vectors - 1)]
        starts.append(args["last_vector"])
        with code.loop(args["row"], args["row"] + code.task * height, height) as row:
            corner = args.pointer("c") + row * args["c_row"] + args["column"]
            addresses = [
                corner + args["c_row"] * m + start for m in range(height) for start in starts
            ]
            with code.when(args["prefetch_count"] > 0):
                self._prefetch(code, args)
                for address in addresses:
                    address.prefetch()
            sums = [Variable(code.constant(0, self.lanes)) for _ in addresses]
            with code.when(args["accumulate"] > 0):
                for total, address in zip(sums, addresses, strict=True):
                    total.value = address.load(self.lanes)
            with code.loop(0, args["pairs"]) as pair:
                offsets = args.pointer("offsets", "i64") + pair * 2
                a = Variable(args.pointer("a", element) + row * args["a_row"] + offsets[0])
                b = Variable(args.pointer("b", element) + offsets[1] + args["column"] * per_word)
                with code.loop(0, args["depth"]):
                    b_row = [(self._words(b.value) + start).load(self.lanes) for start in starts]
                    for m in range(height):
                        scalar = self._words(a.value + args["a_row"] * m).broadcast(self.lanes)
                        for total, vector in zip(sums[m * vectors :], b_row, strict=False):
                            total.value = add_product(scalar, vector, total.value)
                    # Without the barrier, LLVM would increment a separate pointer for each row.
                    a.value = (a.value + args["a_step"]).opaque()
                    b.value += args["b_step"]
            for total, address in zip(sums, addresses, strict=True):
                address.store(total.value)
        return code
