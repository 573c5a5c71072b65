"""The last stage of Winograd's forward pass, which keeps every value inside its own windows.

The transforms mix all the pixels of a tile, so each output carries the rounding error of the
largest of them, and a NaN reaches them all. Outputs for which that matters take the direct sum
instead. Two checks find them, and both depend on nothing but the tile and the weights:

- A window whose norm is zero, or far smaller than that of the tile. Each input channel counts by
  the norm of its weights, so its scale does not matter.
- In one output channel, a result that is not finite or is lost in the rounding error, or several
  that are close to it. This sees what the first cannot: filters that ignore some of their inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, sqrt
from operator import add

import numpy as np

from ...ir.expr import equal, to_real
from ...ir.ops import Reduce, Reduction
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Arguments, Launch
from ..codegen.llvm_ir import Bit, Function, Index, Int, Pointer, Variable, Vector
from ..kernels.epilogues import EpilogueSpec, channel_vectors
from ..kernels.gemm import Product
from ..kernels.reductions import lower_reduce
from ..machine import Machine
from .kernels import Side, TiledKernel
from .problem import Problem
from .transforms import TILES, winograd

# For a kernel's side, how many times the norm of a tile may exceed that of one of its windows.
_MAX_CONTRAST = {3: 64, 4: 64, 5: 256}
# As shares of the sum of an output's absolute terms: a bound on its rounding error, and the size
# below which that error may be a thousandth of the output.
_NOISE, _FAINT = 6e-8, 4e-5
# Fewer faint outputs than this in a tile are taken for chance.
_SEVERAL = 4
# With a larger share of zero weights, filters single out channels, and no faint output is trusted.
_MOSTLY_ZEROS = 0.85


@dataclass(frozen=True)
class WinogradForward(TiledKernel):
    finish: EpilogueSpec

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        x, y = self.sides(code, arguments)
        with self.groups(code.task * arguments["per_task"], arguments) as (first, count):
            x.to_points(arguments.pointer("x"), first, count)
            with code.loop(0, self.points) as point:
                self.multiply(arguments, x, y, point, count)
            with code.loop(0, count) as slot:
                OutputTile(self, arguments, x, y, first + slot).store(slot, self.finish)


def checking_scratch(problem: Problem) -> int:
    """The floats that an `OutputTile` needs. It may overwrite the input at the points."""
    side = problem.window.kernel[0]
    return (problem.tile + side - 1) * side * problem.inputs


def prepare_checks(problem: Problem, taps: Tensor) -> tuple[dict[str, Argument], list[Launch]]:
    """What an `OutputTile` needs besides the tiling, and the launches that measure the weights."""
    window, part, side = problem.window, problem.kernel, problem.window.kernel[0]
    row, column = np.indices((side, side)).reshape(2, -1)
    depth = (row // part * problem.cuts + column // part) * problem.inputs
    in_taps = depth * taps.strides[1] + row % part * taps.strides[2]
    in_taps += column % part * taps.strides[3]
    in_strip = (row * side + column) * problem.inputs
    has_empty_windows = any(
        window.pad[a] >= side or window.output[a] - window.pad[a] > window.input[a] for a in (0, 1)
    )
    growth = 1 + sqrt(problem.depth) / 8  # of the products' rounding error with their depth
    shape = (problem.inputs, problem.cuts**2, problem.outputs, part, part)
    by_output, by_depth, *by_tap = taps.strides
    by_input = taps.view(shape, (by_depth, by_depth * problem.inputs, by_output, *by_tap))
    gains, counts = (Tensor.dense((problem.inputs, 1, 1, 1, 1)) for _ in range(2))
    nonzeros = Tensor.dense((1, 1, 1, 1, 1))
    launches = lower_reduce(
        Reduce(gains, Reduction.SUM, by_input * by_input, (1, 2, 3, 4)),
        Reduce(counts, Reduction.SUM, to_real(~equal(by_input, 0)), (1, 2, 3, 4)),
    )
    launches += lower_reduce(Reduce(nonzeros, Reduction.SUM, counts, (0,)))
    arguments: dict[str, Argument] = {
        "gains": gains,
        "nonzeros": nonzeros,
        "few_nonzeros": (1 - _MOSTLY_ZEROS) * problem.inputs * problem.outputs * side**2,
        "taps": taps,
        "taps_row": taps.strides[1],
        "tap_offsets": np.stack([in_strip, in_taps], axis=1).astype(np.int64),
        "window": side,
        "outside": problem.tile**2 - min(side, problem.tile) * min(side, problem.tile - 1),
        "has_empty_windows": int(has_empty_windows),
        "noise": _NOISE * growth,
        "faint": _FAINT * growth,
        "least_share": (growth * problem.cuts / _MAX_CONTRAST[part]) ** 2,
    }
    return arguments, launches


class OutputTile:
    """Prints the code that takes one tile from the points to the image "y"."""

    def __init__(self, kernel: TiledKernel, given: Arguments, x: Side, y: Side, index: Int) -> None:
        self._code = code = index.code
        self._kernel, self._given, self._x, self._y = kernel, given, x, y
        self._lanes, self._side = kernel.lanes, TILES[kernel.kernel]
        self._source, self._target = (side.locate(index, code.integer(0)) for side in (x, y))
        self._rows = (given["y_height"] - self._target.top).at_most(self._side)
        # For each column of outputs, the range of channels that take the direct sum.
        self._first, self._stop = code.stack("i64", self._side), code.stack("i64", self._side)
        # A large value leaves so many outputs of a whole tile outside its windows, or none.
        inside = self._rows * self._target.columns[1]
        several = (inside * given["outside"] // self._side**2).at_least(_SEVERAL)
        is_selective = (given.pointer("nonzeros").load(1) < given.real("few_nonzeros", 1)).all()
        several = is_selective.select(code.integer(1), several)
        faint = given.real("faint", self._lanes)
        self._faint = is_selective.select(faint * 4, faint)  # The other check is of no help then.
        self._several = several.splat(self._lanes).convert("sitofp", "float")
        self._has_marks = Variable(Bit(code, "false"))

    def store(self, slot: Int, finish: EpilogueSpec) -> None:
        code = self._code
        for entry in range(self._side):
            self._first[entry], self._stop[entry] = self._y.channels, 0
        self._mark_faint_windows()
        with channel_vectors(self._y.channels, self._lanes) as channel:
            self._store_vector(slot, channel, finish)
        with code.when(self._has_marks.value), code.loop(*self._target.columns) as column:
            channels = self._first[column], self._stop[column]
            with code.when(channels[1] > 0):
                self._sum_directly(column, channels, finish)

    def _mark(self, column: Int, first: Index, stop: Int) -> None:
        self._first[column] = self._first[column].at_most(first)
        self._stop[column] = self._stop[column].at_least(stop)
        self._has_marks.value = Bit(self._code, "true")

    def _mark_faint_windows(self) -> None:
        """An energy is a sum of squares over the input channels, each times its gain."""
        code, given, side = self._code, self._given, self._side
        least = self._tile_energy() * given.real("least_share", 1)
        # Each window holds one of the four pixels in the middle, and they nearly always settle it.
        middle = [self._nearest(i, j) for i in (side - 2, side - 1) for j in (side - 2, side - 1)]
        energies = [Variable(code.constant(0, self._lanes)) for _ in middle]
        self._add_squares(energies, middle)
        in_doubt = _falls_short(reduce(_smaller, [_lane_sum(x.value) for x in energies]), least)
        with (
            code.when(in_doubt | (given["has_empty_windows"] > 0)),
            code.loop(*self._target.columns) as column,
            code.loop(0, self._rows) as row,
            code.when(_falls_short(self._window_energy(row, column), least)),
        ):
            self._mark(column, 0, self._y.channels)

    def _tile_energy(self) -> Vector:
        """Of all that the input transforms have read, with the nearest pixels for the padding."""
        code, part, cuts = self._code, self._kernel.kernel, self._given["x_cuts"]
        energies = [Variable(code.constant(0, self._lanes)) for _ in range(self._side + part - 1)]
        with code.loop(0, cuts * part, part) as left:
            columns = [self._column_offset(left + j) for j in range(len(energies))]
            with code.loop(0, cuts * part + (self._side - 1)) as row:
                start = self._row_start(row)
                self._add_squares(energies, [start + column for column in columns])
        return _lane_sum(reduce(add, [energy.value for energy in energies]))

    def _window_energy(self, row: Int, column: Int) -> Vector:
        code, window = self._code, self._given["window"]
        energy = Variable(code.constant(0, self._lanes))
        with (
            code.loop(row, row + window) as i,
            code.loop(column, column + window) as j,
            code.when(self._is_inside(i, j)),
        ):
            self._add_squares([energy], [self._nearest(i, j)])
        return _lane_sum(energy.value)

    def _add_squares(self, totals: Sequence[Variable[Vector]], pixels: Sequence[Pointer]) -> None:
        with channel_vectors(self._x.channels, self._lanes) as channel:
            gain = (self._given.pointer("gains") + channel).load(self._lanes)
            for total, pixel in zip(totals, pixels, strict=True):
                value = (pixel + channel).load(self._lanes)
                total.value = (value * gain).multiply_add(value, total.value)

    def _store_vector(self, slot: Int, channel: Int, finish: EpilogueSpec) -> None:
        """Stores a vector of channels of the whole tile, and marks the doubtful results."""
        code, given, lanes, y = self._code, self._given, self._lanes, self._y
        terms = self._sum_of_terms(y.scratch + slot * y.row + channel)
        noise, faint = terms * given.real("noise", lanes), terms * self._faint
        smallest, count = Variable(code.constant(inf, lanes)), Variable(code.constant(0, lanes))
        by_column = code.stack("float", self._side * lanes)

        def observe(column: Int, values: Sequence[Vector]) -> None:
            sizes = [
                inside.select(value.function("fabs"), value.match(inf))
                for inside, value in zip(self._target.rows, values, strict=True)
            ]
            for size in sizes:
                count.value = (count.value + 1).where(size < faint, count.value)
            least = reduce(_smaller, sizes)
            (by_column + column * lanes).store(least)
            smallest.value = _smaller(least, smallest.value)

        def store(pixel: Int, value: Vector) -> None:
            place = given.pointer("y") + pixel * y.pixel + channel
            place.store(finish.apply(given, value, pixel, channel))

        y.from_points(self._target, slot, channel, store, observe)
        limit = faint.where(count.value >= self._several, noise)
        with (
            code.when(_falls_short(smallest.value, limit)),
            code.loop(*self._target.columns) as column,
            code.when(_falls_short((by_column + column * lanes).load(lanes), limit)),
        ):
            self._mark(column, channel, channel + lanes)

    def _sum_of_terms(self, start: Pointer) -> Vector:
        """A bound on the sum of the absolute terms that the output transform adds for a result."""
        factors = np.abs(winograd(self._kernel.kernel).outputs.matrix).max(axis=1).tolist()
        total = zero = self._code.constant(0, self._lanes)
        for row_factor in factors:
            line = zero
            for factor in factors:
                line = start.load(self._lanes).function("fabs").multiply_add(factor, line)
                start = (start + self._y.point).opaque()  # or LLVM would spill all the offsets
            total = line.multiply_add(row_factor, total)
        return total

    def _sum_directly(self, column: Int, channels: tuple[Int, Int], finish: EpilogueSpec) -> None:
        """Copies the strip of input under a column of outputs, with its padding, and multiplies."""
        code, given, x, y = self._code, self._given, self._x, self._y
        window, strip, (first, stop) = given["window"], code.scratch, channels
        with code.loop(0, self._rows + window - 1) as i, code.loop(0, window) as j:
            is_inside = self._is_inside(i, column + j)
            source = is_inside.select(self._nearest(i, column + j), given.pointer("zeros"))
            with channel_vectors(x.channels, self._lanes) as channel:
                place = strip + (i * window + j) * x.channels + channel
                place.store((source + channel).load(self._lanes))
        top, width = self._target.corner + column, self._target.width
        Product(
            a=strip,
            b=given.pointer("taps") + first,
            c=given.pointer("y") + top * y.pixel + first,
            rows=self._rows,
            columns=stop - first,
            depth=x.channels,
            a_row=window * x.channels,
            a_step=1,
            b_step=given["taps_row"],
            c_row=width * y.pixel,
            pairs=window * window,
            offsets=given.pointer("tap_offsets", "i64"),
        ).call(given.pointer("gemm"))
        if finish.steps:
            with code.loop(top, top + self._rows * width, width) as pixel:
                start = given.pointer("y") + pixel * y.pixel
                finish.apply_in_place(given, start, pixel, channels, self._lanes)

    def _is_inside(self, row: Int, column: Int) -> Bit:
        row, column = self._source.top + row, self._source.left + column
        is_before_end = (row < self._given["x_height"]) & (column < self._source.width)
        return (row >= 0) & (column >= 0) & is_before_end

    def _nearest(self, row: Index, column: Index) -> Pointer:
        """The input pixel at this place of the tile or, for padding, the nearest in the image."""
        return self._row_start(row) + self._column_offset(column)

    def _row_start(self, row: Index) -> Pointer:
        tile, height = self._source, self._given["x_height"]
        row = tile.image * height + (tile.top + row).at_most(height - 1).at_least(0)
        return self._given.pointer("x") + row * tile.width * self._x.pixel

    def _column_offset(self, column: Index) -> Int:
        tile = self._source
        return (tile.left + column).at_most(tile.width - 1).at_least(0) * self._x.pixel


def _lane_sum(vector: Vector) -> Vector:
    while half := vector.lanes // 2:
        vector = vector.pick(range(half)) + vector.pick(range(half, 2 * half))
    return vector


def _smaller(first: Vector, second: Vector) -> Vector:
    return first.where(first < second, second)


def _falls_short(size: Vector, limit: Vector) -> Bit:
    """Whether in any lane the size is below the limit, or the limit is infinite or NaN."""
    return ~(size - limit >= 0).all()
