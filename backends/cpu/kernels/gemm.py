"""The micro-kernel under convolution, Winograd's products and matmul.

    C[m, n] (+)= the sum over `pairs` and over k < depth of A[pair + m, k] * B[pair + k, n]

An element of A is broadcast, so A may have any strides and is never packed; rows of B and C are
vectors. A table of offsets for each pair stands in for im2col. Everything is a run-time argument,
so this is compiled once for each vector width.
"""

from dataclasses import dataclass, fields

from ..codegen.kernel import Arguments, Kernel
from ..codegen.llvm_ir import Function, Index, Int, Pointer, Variable
from ..machine import Machine

# More rows would run out of address registers.
_MAX_ROWS = 8
_LINE = 16  # floats
STREAM_WORDS = 5


@dataclass(frozen=True, kw_only=True)
class Product:
    """The arguments of one call. There must be at least a vector of columns."""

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
    # Each is an address, a length, a step, a count of steps and a pace. Every tile takes that many
    # steps, while any are left, and prefetches the length at each. It prefetches its part of C too.
    streams: Pointer | None = None
    stream_count: Index = 0

    def call(self, gemm: Pointer) -> None:
        code = gemm.code
        block = code.stack("i64", len(_NAMES) + 2)
        no_offsets = block + len(_NAMES)
        no_offsets[0] = no_offsets[1] = 0
        for slot, entry in enumerate(fields(self)):
            value = getattr(self, entry.name)
            block[slot] = no_offsets if value is None else value
        code.call(gemm, block, 0, code.scratch)


# The tiles find their place in the same block, after the caller's arguments.
_PLACE = ("row", "column", "last_vector")
_NAMES = (*(entry.name for entry in fields(Product)), *_PLACE)


def panel_vectors(machine: Machine) -> int:
    return 4 if machine.registers == 32 else 3


@dataclass(frozen=True)
class Gemm(Kernel):
    lanes: int

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        arguments = Arguments(code, _NAMES)
        widest, columns = panel_vectors(machine), arguments["columns"]
        column = Variable(code.integer(0))
        with code.repeat() as again:
            # The last two panels share what is left, so the one whose last vector overlaps is
            # never a single vector: both copies of a column must be computed in the same tile.
            left = (columns - column.value + (self.lanes - 1)) // self.lanes
            vectors = (left > widest).select((left // 2).at_most(widest), left)
            end = (column.value + vectors * self.lanes).at_most(columns)
            code.block[_NAMES.index("column")] = column.value
            code.block[_NAMES.index("last_vector")] = end - self.lanes - column.value
            for width in range(1, widest + 1):
                with code.when(vectors.equals(width)):
                    self._panel(code, arguments["rows"], width, machine)
            column.value = end
            again.value = end < columns

    def _panel(self, code: Function, rows: Int, vectors: int, machine: Machine) -> None:
        spare = 1 if machine.is_x86 else 4
        tallest = min(_MAX_ROWS, (machine.registers - vectors - spare) // vectors)
        tiles = {height: self._tile(code, height, vectors) for height in range(1, tallest + 1)}
        row = Variable(code.integer(0))
        with code.repeat() as again:
            # Rows are balanced likewise: 4 + 4 keeps more multipliers busy than 6 + 2.
            left = rows - row.value
            height = (left > tallest).select((left // 2).at_most(tallest), left)
            count = ((left - tallest) // tallest).at_least(1)
            count = (left > 2 * tallest).select(count, code.integer(1))
            code.block[_NAMES.index("row")] = row.value
            for size, tile in tiles.items():
                with code.when(height.equals(size)):
                    code.call(tile, code.block, count, code.scratch)
            row.value += height * count
            again.value = row.value < rows

    def _prefetch(self, code: Function, given: Arguments) -> None:
        with code.loop(0, given["stream_count"]) as number:
            stream = given.pointer("streams", "i64") + number * STREAM_WORDS
            with code.loop(0, stream[4].at_most(stream[3])):
                start = stream[0].as_pointer()
                stream[0], stream[3] = start + stream[2], stream[3] - 1
                with code.loop(0, stream[1], _LINE) as offset:
                    (start + offset).prefetch()

    def _tile(self, caller: Function, height: int, vectors: int) -> Function:
        """A function that computes `task` tiles, one below the other, in registers."""
        code = caller.module.add_function()
        given = Arguments(code, _NAMES)
        starts: list[Index] = [vector * self.lanes for vector in range(vectors - 1)]
        starts.append(given["last_vector"])
        with code.loop(given["row"], given["row"] + code.task * height, height) as row:
            corner = given.pointer("c") + row * given["c_row"] + given["column"]
            places = [
                corner + given["c_row"] * m + start for m in range(height) for start in starts
            ]
            with code.when(given["stream_count"] > 0):
                self._prefetch(code, given)
                for place in places:
                    place.prefetch()
            sums = [Variable(code.constant(0, self.lanes)) for _ in places]
            with code.when(given["accumulate"] > 0):
                for total, place in zip(sums, places, strict=True):
                    total.value = place.load(self.lanes)
            with code.loop(0, given["pairs"]) as pair:
                offsets = given.pointer("offsets", "i64") + pair * 2
                a = Variable(given.pointer("a") + row * given["a_row"] + offsets[0])
                b = Variable(given.pointer("b") + given["column"] + offsets[1])
                with code.loop(0, given["depth"]):
                    b_row = [(b.value + start).load(self.lanes) for start in starts]
                    for m in range(height):
                        scalar = (a.value + given["a_row"] * m).broadcast(self.lanes)
                        for total, vector in zip(sums[m * vectors :], b_row, strict=False):
                            total.value = scalar.multiply_add(vector, total.value)
                    # Left to itself, LLVM would step a pointer for each row.
                    a.value = (a.value + given["a_step"]).opaque()
                    b.value += given["b_step"]
            for total, place in zip(sums, places, strict=True):
                place.store(total.value)
        return code
