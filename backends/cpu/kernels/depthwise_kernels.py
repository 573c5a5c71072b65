"""The kernels of depthwise convolution and of narrow groups, with vectors across the channels.

They walk the pixels of one set of images, a few neighbours at a time, and read a source. A table
for each outer axis says which line of the source each tap meets, so no input is copied. The last
axis is unrolled, so that neighbouring pixels share their loads.

A vector holds several whole groups. Each lane's input is multiplied by one weight for each output
of its group: weight number r is that of the output r lanes further on, cyclically. The sums then
move to their outputs' lanes only once, after all the taps.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import add
from typing import NamedTuple

from ...ir.expr import Shape
from ..codegen.kernel import Arguments, Kernel
from ..codegen.llvm_ir import Function, Int, Pointer, Variable, Vector
from ..codegen.loop_nest import iterate_nest
from ..machine import Machine
from .epilogues import EpilogueSpec, channel_vectors


class Column(NamedTuple):
    """A pixel of the source's line, and the pairs of a walked pixel and a tap that meet it."""

    offset: int  # from the first that the chunk reads
    uses: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class _Chunk:
    """Neighbouring pixels of one line, and the addresses that they read."""

    first: Int  # counted through the batch
    count: Int  # The kernels compute a whole chunk even if fewer pixels are left.
    lines: Int  # how many lines of the source it meets
    table: Pointer  # for each such line, the number of its first tap and each column's address
    ahead: Pointer  # the part of the source that the next line of pixels will be the first to read


def counters(outer_axes: int) -> list[str]:
    """Return the names of the offsets in a launch's loop nest."""
    return ["image", *(f"axis{axis}" for axis in range(outer_axes)), "pixel"]


@dataclass(frozen=True)
class _Gathering(Kernel):
    kernel: Shape
    lanes: int
    group: int  # channels
    pixels: int  # in a chunk
    columns: tuple[Column, ...]

    @contextmanager
    def chunks(self, code: Function, args: Arguments) -> Iterator[_Chunk]:
        source, most, words = args.pointer("source"), prod(self.kernel[:-1]), len(self.columns) + 1
        table, starts = code.stack("i64", most * words), code.stack("i64", most)
        with iterate_nest(code, args, counters(len(self.kernel) - 1)) as at:
            lines, newest = Variable(code.integer(0)), Variable(at["image"])
            with self._lines_met(args, at, 0, at["image"], code.integer(0)) as (start, tap):
                starts[lines.value], table[lines.value * words] = start, tap * self.kernel[-1]
                lines.value += 1
                newest.value = newest.value.at_least(start)
            with code.loop(0, args["width"], self.pixels) as x:
                first = x // self.pixels * args["chunk_step"] + args["first_column"]
                with code.loop(0, lines.value) as line:
                    for number, column in enumerate(self.columns, 1):
                        place = first + column.offset
                        is_inside = (place >= 0) & (place < args["source_width"])
                        address = source + starts[line] + place * args["channels"]
                        table[line * words + number] = is_inside.select(
                            address, args.pointer("zeros")
                        )
                ahead = source + newest.value + args["source_line"] + x * args["pace"]
                count = (args["width"] - x).at_most(self.pixels)
                yield _Chunk(at["pixel"] + x, count, lines.value, table, ahead)

    @contextmanager
    def _lines_met(
        self, args: Arguments, at: dict[str, Int], axis: int, start: Int, tap: Int
    ) -> Iterator[tuple[Int, Int]]:
        """Yield the offset and the number of each line of taps that meets the source."""
        if axis == len(self.kernel) - 1:
            yield start, tap
            return
        size, code = self.kernel[axis], start.code
        with code.loop(0, size) as n:
            step = args.pointer(f"offsets{axis}", "i64")[at[f"axis{axis}"] * size + n]
            with (
                code.when(step >= 0),
                self._lines_met(args, at, axis + 1, start + step, tap * size + n) as line,
            ):
                yield line

    @contextmanager
    def lines(
        self, args: Arguments, chunk: _Chunk, channel: Int
    ) -> Iterator[tuple[Int, Iterator[tuple[Vector, int, int]]]]:
        """Yield each line's first tap, and its terms as (source's vector, pixel, tap)."""
        element = args.pointer("source").element

        def terms(row: Pointer) -> Iterator[tuple[Vector, int, int]]:
            for number, column in enumerate(self.columns, 1):
                x = (row[number].as_pointer(element) + channel).load(self.lanes)
                yield from ((x, pixel, tap) for pixel, tap in column.uses)

        with channel.code.loop(0, chunk.lines) as line:
            row = chunk.table + line * (len(self.columns) + 1)
            yield row[0], terms(row)

    def rotated(self, vector: Vector, places: int) -> Vector:
        """Move each lane `places` further on within its group."""
        size = self.group
        return vector.pick([n - n % size + (n - places) % size for n in range(self.lanes)])

    def prefetch(self, args: Arguments, chunk: _Chunk, channel: Int, walked: str) -> None:
        """Prefetch this vector's share of the source, and of the images that are walked."""
        channels = args["channels"]
        start = args.pointer(walked) + (chunk.first + 2 * self.pixels) * channels + channel
        for pixel in range(self.pixels):
            (start + channels * pixel).prefetch()
        with channel.code.loop(channel, args["pace"] * self.pixels, channels * 2) as offset:
            (chunk.ahead + offset).prefetch()
            (chunk.ahead + offset + channels).prefetch()


@dataclass(frozen=True)
class DepthwiseKernel(_Gathering):
    epilogue_spec: EpilogueSpec

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        channels, lanes, group = arguments["channels"], self.lanes, self.group
        results = code.stack("float", self.pixels * machine.lanes)
        with self.chunks(code, arguments) as chunk, channel_vectors(channels, lanes) as channel:
            self.prefetch(arguments, chunk, channel, "target")
            # Each vector has weights of its own, whether or not it overlaps the one before.
            number = (channel + lanes - 1) // lanes
            weights = arguments.pointer("weights") + number * (prod(self.kernel) * group * lanes)
            zero = code.constant(0, lanes)
            sums = [[Variable(zero) for _ in range(group)] for _ in range(self.pixels)]
            with self.lines(arguments, chunk, channel) as (first_tap, terms):
                start = weights + first_tap * (group * lanes)
                for x, pixel, tap in terms:
                    for r, total in enumerate(sums[pixel]):
                        weight = (start + (tap * group + r) * lanes).load(lanes)
                        total.value = x.multiply_add(weight, total.value)
            for pixel, totals in enumerate(sums):
                result = reduce(add, (self.rotated(x.value, r) for r, x in enumerate(totals)))
                (results + pixel * machine.lanes).store(result)
            with code.loop(0, chunk.count) as n:
                result, place = (results + n * machine.lanes).load(lanes), chunk.first + n
                address = arguments.pointer("target") + place * channels + channel
                address.store(self.epilogue_spec.apply(arguments, result, place, channel))


@dataclass(frozen=True)
class DepthwiseWeightsKernel(_Gathering):
    """Sums the weight gradient in each task's scratch, where the last vector does not overlap."""

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        channels, lanes, group = arguments["channels"], self.lanes, self.group
        count = prod(self.kernel) * group

        @contextmanager
        def vectors() -> Iterator[tuple[Int, Pointer]]:
            with code.loop(0, channels, lanes) as nominal:
                yield nominal.at_most(channels - lanes), code.scratch + nominal * count

        with vectors() as (_, sums), code.loop(0, count) as number:
            (sums + number * lanes).store(code.constant(0, lanes))
        with self.chunks(code, arguments) as chunk, vectors() as (channel, sums):
            self.prefetch(arguments, chunk, channel, "dy")
            self._add(arguments, chunk, channel, sums)
        with vectors() as (channel, sums), code.loop(0, count) as number:
            address = arguments.pointer("partials") + (code.task * count + number) * channels
            (address + channel).store((sums + number * lanes).load(lanes))

    def _add(self, args: Arguments, chunk: _Chunk, channel: Int, sums: Pointer) -> None:
        lanes, group, dys = self.lanes, self.group, []
        for pixel in range(self.pixels):
            address = args.pointer("dy") + (chunk.first + pixel) * args["channels"]
            address = (chunk.count > pixel).select(address, args.pointer("zeros"))
            dy = (address + channel).load(lanes)
            dys.append([self.rotated(dy, -r) for r in range(group)])
        with self.lines(args, chunk, channel) as (first_tap, terms):
            start = sums + first_tap * (group * lanes)
            addresses = [start + n * lanes for n in range(self.kernel[-1] * group)]
            totals = [address.load(lanes) for address in addresses]
            for x, pixel, tap in terms:
                for n, dy in enumerate(dys[pixel], tap * group):
                    totals[n] = x.multiply_add(dy, totals[n])
            for address, total in zip(addresses, totals, strict=True):
                address.store(total)
