"""Winograd's output transform, with checks that keep rounding errors out of other windows.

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

import numpy as np

from ...ir.expr import equal, to_real
from ...ir.ops import Reduce, Reduction
from ...ir.sizes import larger
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Arguments, Launch
from ..codegen.llvm_ir import Bit, Function, Index, Int, Pointer, Variable, Vector
from ..kernels.epilogues import EpilogueSpec, channel_vectors
from ..kernels.gemm import GemmCall
from ..kernels.reductions import lower_reduce
from ..machine import Machine
from .kernels import Side, TiledKernel
from .problem import Problem
from .transforms import TILES, winograd

# For a kernel's side, how many times the norm of a tile may exceed that of one of its windows.
_MAX_CONTRAST = {3: 64, 4: 64, 5: 256}
# As fractions of the sum of an output's absolute terms: a bound on its rounding error, and the size
# below which that error may be a thousandth of the output.
_NOISE, _FAINT = 6e-8, 4e-5
# Fewer faint outputs than this in a tile are taken for chance.
_SEVERAL = 4
# Above this fraction of zero weights, filters select channels, so no faint output is trusted.
_MOSTLY_ZEROS = 0.85


@dataclass(frozen=True)
class WinogradForward(TiledKernel):
    epilogue_spec: EpilogueSpec

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        x, y = self.sides(code, arguments)
        with self.groups(code.task * arguments["per_task"], arguments) as (first, count):
            x.to_winograd(arguments.pointer("x"), first, count)
            with code.loop(0, self.points) as point:
                self.multiply(arguments, x, y, point, count)
            with code.loop(0, count) as slot:
                OutputTile(self, arguments, x, y, first + slot).store(slot, self.epilogue_spec)


def checking_scratch(problem: Problem, used: int = 0) -> tuple[dict[str, Argument], int]:
    """Return an `OutputTile`'s arguments for scratch, and the floats of scratch with `used`.

    Its copy of the input may overwrite the transformed input, but its sums come after all else.
    """
    side = problem.window.kernel[0]
    start = larger(used, (problem.tile + side - 1) * side * problem.inputs)
    return {"sums_scratch": start}, start + problem.tile * problem.row(problem.outputs)


def prepare_checks(problem: Problem, taps: Tensor) -> tuple[dict[str, Argument], list[Launch]]:
    """Return the extra arguments of an `OutputTile`, and the launches that measure the weights."""
    window, part, side = problem.window, problem.kernel, problem.window.kernel[0]
    row, column = np.indices((side, side)).reshape(2, -1)
    depth = (row // part * problem.cuts + column // part) * problem.inputs
    in_taps = depth * taps.strides[1] + row % part * taps.strides[2]
    in_taps += column % part * taps.strides[3]
    in_strip = (row * side + column) * problem.inputs
    has_empty_windows = any(
        window.pad[a] >= side or window.output[a] - window.pad[a] > window.input[a] for a in (0, 1)
    )
    growth = 1 + sqrt(problem.depth) / 8  # how the GEMM's rounding error grows with its depth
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
        "min_energy_ratio": (growth * problem.cuts / _MAX_CONTRAST[part]) ** 2,
    }
    return arguments, launches


class OutputTile:
    """Emits the output transform of one tile, from the Winograd domain to the image "y"."""

    def __init__(self, kernel: TiledKernel, args: Arguments, x: Side, y: Side, index: Int) -> None:
        self._code = code = index.code
        self._kernel, self._args, self._x, self._y = kernel, args, x, y
        self._lanes, self._x_lanes = kernel.widths.y, kernel.widths.x
        self._side = TILES[kernel.kernel]
        self._source, self._target = (side.locate(index, code.integer(0)) for side in (x, y))
        self._rows = (args["y_height"] - self._target.top).at_most(self._side)
        # For each column of outputs, the range of channels that take the direct sum.
        self._first, self._stop = code.stack("i64", self._side), code.stack("i64", self._side)
        # A large input lies outside the windows of at least this many outputs of the tile, or of
        # none.
        inside = self._rows * self._target.columns[1]
        several = (inside * args["outside"] // self._side**2).at_least(_SEVERAL)
        is_selective = (args.pointer("nonzeros").load(1) < args.real("few_nonzeros", 1)).all()
        several = is_selective.select(code.integer(1), several)
        faint = args.real("faint", self._lanes)
        self._faint = is_selective.select(faint * 4, faint)  # The other check is of no help then.
        self._several = several.splat(self._lanes).convert("sitofp", "float")
        self._has_marks = Variable(Bit(code, "false"))

    def store(self, slot: Int, epilogue_spec: EpilogueSpec) -> None:
        code = self._code
        for entry in range(self._side):
            self._first[entry], self._stop[entry] = self._y.channels, 0
        self._mark_faint_windows()
        with channel_vectors(self._y.channels, self._lanes) as channel:
            self._store_vector(slot, channel, epilogue_spec)
        with code.when(self._has_marks.value), code.loop(*self._target.columns) as column:
            channels = self._first[column], self._stop[column]
            with code.when(channels[1] > 0):
                self._sum_directly(column, channels, epilogue_spec)

    def _mark(self, column: Int, first: Index, stop: Int) -> None:
        self._first[column] = self._first[column].at_most(first)
        self._stop[column] = self._stop[column].at_least(stop)
        self._has_marks.value = Bit(self._code, "true")

    def _mark_faint_windows(self) -> None:
        """Mark windows of low energy, which is the sum of squared inputs times their gains."""
        code, args, side = self._code, self._args, self._side
        least = self._tile_energy() * args.real("min_energy_ratio", 1)
        # Each window holds one of the four pixels in the middle, and they nearly always settle it.
        middle = [self._nearest(i, j) for i in (side - 2, side - 1) for j in (side - 2, side - 1)]
        energies = [Variable(code.constant(0, self._x_lanes)) for _ in middle]
        self._add_squares(energies, middle)
        in_doubt = _falls_short(reduce(_smaller, [x.value.sum() for x in energies]), least)
        with (
            code.when(in_doubt | (args["has_empty_windows"] > 0)),
            code.loop(*self._target.columns) as column,
            code.loop(0, self._rows) as row,
            code.when(_falls_short(self._window_energy(row, column), least)),
        ):
            self._mark(column, 0, self._y.channels)

    def _tile_energy(self) -> Vector:
        """Return the energy of all that the input transforms read. Padding repeats the edge."""
        code, part, cuts = self._code, self._kernel.kernel, self._args["x_cuts"]
        energies = [Variable(code.constant(0, self._x_lanes)) for _ in range(self._side + part - 1)]
        with code.loop(0, cuts * part, part) as left:
            columns = [self._column_offset(left + j) for j in range(len(energies))]
            with code.loop(0, cuts * part + (self._side - 1)) as row:
                start = self._row_start(row)
                self._add_squares(energies, [start + column for column in columns])
        return reduce(Vector.__add__, [energy.value for energy in energies]).sum()

    def _window_energy(self, row: Int, column: Int) -> Vector:
        code, window = self._code, self._args["window"]
        energy = Variable(code.constant(0, self._x_lanes))
        with (
            code.loop(row, row + window) as i,
            code.loop(column, column + window) as j,
            code.when(self._is_inside(i, j)),
        ):
            self._add_squares([energy], [self._nearest(i, j)])
        return energy.value.sum()

    def _add_squares(self, totals: Sequence[Variable[Vector]], pixels: Sequence[Pointer]) -> None:
        with channel_vectors(self._x.channels, self._x_lanes) as channel:
            gain = (self._args.pointer("gains") + channel).load(self._x_lanes)
            for total, pixel in zip(totals, pixels, strict=True):
                value = (pixel + channel).load(self._x_lanes)
                total.value = (value * gain).multiply_add(value, total.value)

    def _store_vector(self, slot: Int, channel: Int, epilogue_spec: EpilogueSpec) -> None:
        """Store one vector of channels of the whole tile, and mark the doubtful results."""
        code, args, lanes, y = self._code, self._args, self._lanes, self._y
        terms = self._sum_of_terms(y.scratch + slot * y.row + channel)
        noise, faint = terms * args.real("noise", lanes), terms * self._faint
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
            address = args.pointer("y") + pixel * y.pixel + channel
            address.store(epilogue_spec.apply(args, value, pixel, channel))

        y.from_winograd(self._target, slot, channel, store, observe)
        limit = faint.where(count.value >= self._several, noise)
        with (
            code.when(_falls_short(smallest.value, limit)),
            code.loop(*self._target.columns) as column,
            code.when(_falls_short((by_column + column * lanes).load(lanes), limit)),
        ):
            self._mark(column, channel, channel + lanes)

    def _sum_of_terms(self, start: Pointer) -> Vector:
        """Return a bound on the sum of the absolute terms in a result of the output transform."""
        factors = np.abs(winograd(self._kernel.kernel).outputs.matrix).max(axis=1).tolist()
        total = zero = self._code.constant(0, self._lanes)
        for row_factor in factors:
            line = zero
            for factor in factors:
                line = start.load(self._lanes).function("fabs").multiply_add(factor, line)
                start = (start + self._y.point).opaque()  # Keeps LLVM from spilling offsets.
            total = line.multiply_add(row_factor, total)
        return total

    def _sum_directly(
        self, column: Int, channels: tuple[Int, Int], epilogue_spec: EpilogueSpec
    ) -> None:
        """Recompute a column of outputs by direct convolution, from a padded copy of its input."""
        code, args, x, y = self._code, self._args, self._x, self._y
        window, strip, lanes = args["window"], code.scratch, self._kernel.lanes
        first, row_length = channels[0].at_most(args["taps_row"] - lanes), args["taps_row"]
        with code.loop(0, self._rows + window - 1) as i, code.loop(0, window) as j:
            is_inside = self._is_inside(i, column + j)
            source = is_inside.select(self._nearest(i, column + j), args.pointer("zeros"))
            with channel_vectors(x.channels, self._x_lanes) as channel:
                address = strip + (i * window + j) * x.channels + channel
                address.store((source + channel).load(self._x_lanes))
        top, width = self._target.corner + column, self._target.width
        sums = code.scratch + args["sums_scratch"]
        GemmCall(
            a=strip,
            b=args.pointer("taps") + first,
            c=sums + first,
            rows=self._rows,
            columns=(channels[1] - first).at_least(lanes),
            depth=x.channels,
            a_row=window * x.channels,
            a_step=1,
            b_step=row_length,
            c_row=row_length,
            pairs=window * window,
            offsets=args.pointer("tap_offsets", "i64"),
        ).call(args.pointer("gemm"))
        with code.loop(0, self._rows) as row:
            pixel, results = top + row * width, sums + row * row_length
            target = args.pointer("y") + pixel * y.pixel
            epilogue_spec.apply_to_pixel(args, results, target, pixel, channels, self._lanes)

    def _is_inside(self, row: Int, column: Int) -> Bit:
        row, column = self._source.top + row, self._source.left + column
        is_before_end = (row < self._args["x_height"]) & (column < self._source.width)
        return (row >= 0) & (column >= 0) & is_before_end

    def _nearest(self, row: Index, column: Index) -> Pointer:
        """Return the input pixel at this position in the tile, or the nearest one for padding."""
        return self._row_start(row) + self._column_offset(column)

    def _row_start(self, row: Index) -> Pointer:
        tile, height = self._source, self._args["x_height"]
        row = tile.image * height + (tile.top + row).at_most(height - 1).at_least(0)
        return self._args.pointer("x") + row * tile.width * self._x.pixel

    def _column_offset(self, column: Index) -> Int:
        tile = self._source
        return (tile.left + column).at_most(tile.width - 1).at_least(0) * self._x.pixel


def _smaller(first: Vector, second: Vector) -> Vector:
    return first.where(first < second, second)


def _falls_short(size: Vector, limit: Vector) -> Bit:
    """Return whether in any lane the size is below the limit, or the limit is not finite."""
    return ~(size - limit >= 0).all()
