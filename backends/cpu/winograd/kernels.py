"""The kernels of Winograd convolution.

A task takes a few dozen tiles at a time through the input transform, the GEMMs and the output
transform, so that they never leave the core's cache. In the Winograd domain, each element of a tile
belongs to an interpolation point. There is one GEMM for each point, on a (tiles, channels) matrix.

A large kernel is cut into square parts. The input is transformed once for each part, shifted to
that part's position, and each copy counts as further input channels.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..codegen.kernel import Arguments, Kernel
from ..codegen.llvm_ir import Bit, Function, Index, Int, Pointer, Vector
from ..codegen.loop_nest import task_range
from ..kernels.epilogues import EpilogueSpec, channel_vectors
from ..kernels.gemm import GemmCall
from ..machine import Machine
from .transforms import TILES, TileCode, winograd


class Widths(NamedTuple):
    """The lanes of the GEMMs' vectors, and of the transforms', which must fit in the channels."""

    gemm: int
    x: int
    y: int


@dataclass(frozen=True)
class _Tile:
    """Where a tile lies in one image of the input ("x") or the output ("y")."""

    image: Int
    number: Int  # within the image
    corner: Int  # its first pixel, counted through the batch; it may lie outside the image
    top: Int  # the row and the column of that pixel
    left: Int
    width: Int  # of the image
    rows: Sequence[Bit]  # whether each row is inside the image
    columns: tuple[Int, Int]  # the range of columns inside the image


class Side:
    """The input or the output: its images, and the scratch for its tiles in the Winograd domain."""

    def __init__(
        self, args: Arguments, name: str, tile: TileCode, kernel: int, start: Pointer
    ) -> None:
        self._code, self._args, self._name, self._tile = tile.code, args, name, tile
        self._kernel, self._cuts = kernel, args[f"{name}_cuts"]
        self.channels, self.pixel = args[f"{name}_channels"], args[f"{name}_pixel"]
        self.row, self.point = args[f"{name}_row"], args[f"{name}_point"]
        self.scratch = start + args[f"{name}_scratch"]
        self.parts = self._cuts * self._cuts
        self.width = self.parts * self.channels  # of the matrix at a point

    def at(self, point: Int) -> Pointer:
        return self.scratch + point * self.point

    def locate(self, index: Int, part: Int) -> _Tile:
        args, side, step = self._args, self._tile.transform.side, TILES[self._kernel]
        image, number = index // args["image_tiles"], index % args["image_tiles"]
        height, width = args[f"{self._name}_height"], args[f"{self._name}_width"]
        top = number // args["row_tiles"] * step - args[f"{self._name}_top"]
        left = number % args["row_tiles"] * step - args[f"{self._name}_left"]
        top, left = top + part // self._cuts * self._kernel, left + part % self._cuts * self._kernel
        rows = [(top + i >= 0) & (top + i < height) for i in range(side)]
        columns = (0 - left).at_least(0), (width - left).at_most(side)
        corner = (image * height + top) * width + left
        return _Tile(image, number, corner, top, left, width, rows, columns)

    def to_winograd(self, images: Pointer, first: Int, count: Int) -> None:
        with self._code.loop(0, count) as slot, self._code.loop(0, self.parts) as part:
            tile, lanes = self.locate(first + slot, part), self._tile.lanes
            rows = [
                inside.select(
                    images + (tile.corner + tile.width * i) * self.pixel,
                    self._args.pointer("zeros"),
                )
                for i, inside in enumerate(tile.rows)
            ]
            with channel_vectors(self.channels, lanes) as channel:
                self._tile.to_winograd(
                    lambda j: [(row + (j * self.pixel + channel)).load(lanes) for row in rows],
                    tile.columns,
                    self.scratch + slot * self.row + part * self.channels + channel,
                    self.point,
                )

    def from_winograd(
        self,
        tile: _Tile,
        slot: Int,
        column: Int,
        store: Callable[[Int, Vector], None],
        observe: Callable[[Int, Sequence[Vector]], None] | None = None,
    ) -> None:
        """Transform a tile back. Call `store` for each pixel, and `observe` for each column."""

        def write(j: Int, values: Sequence[Vector]) -> None:
            if observe:
                observe(j, values)
            for i, (inside, value) in enumerate(zip(tile.rows, values, strict=True)):
                with self._code.when(inside):
                    store(tile.corner + tile.width * i + j, value)

        start = self.scratch + slot * self.row + column
        self._tile.from_winograd(start, self.point, tile.columns, write)

    def add_tile(
        self,
        images: Pointer,
        index: Int,
        slot: Int,
        epilogue_spec: EpilogueSpec,
        channels: tuple[Index, Int] | None = None,
    ) -> None:
        """Add a tile to dx. Tiles overlap, so dx is zeroed first, with the epilogue last."""
        code, args, lanes = self._code, self._args, self._tile.lanes
        first, stop = channels = channels or (0, self.channels)
        tile, area = self.locate(index, code.integer(0)), args["x_height"] * args["x_width"]
        pixels = tile.image * area, (tile.image + 1) * area
        with (
            code.when(tile.number.equals(0)),
            code.loop(*pixels) as pixel,
            code.loop(first, stop, lanes) as nominal,
        ):
            address = images + pixel * self.pixel + nominal.at_most(stop - lanes)
            address.store(code.constant(0, lanes))

        with code.loop(0, self.parts) as part:
            shifted = self.locate(index, part)
            with code.loop(first, stop, lanes) as nominal:
                channel = nominal.at_most(stop - lanes)
                is_new = code.iota(lanes) >= (nominal - channel).splat(lanes)

                def add(pixel: Int, value: Vector) -> None:
                    address = images + pixel * self.pixel + channel
                    address.store(address.load(lanes) + value.where(is_new, 0))

                self.from_winograd(shifted, slot, part * self.channels + channel, add)

        if epilogue_spec.instructions:
            is_last = tile.number.equals(args["image_tiles"] - 1)
            with code.when(is_last), code.loop(*pixels) as pixel:
                start = images + pixel * self.pixel
                epilogue_spec.apply_to_pixel(args, start, start, pixel, channels, lanes)


@dataclass(frozen=True)
class TiledKernel(Kernel):
    kernel: int
    widths: Widths
    is_staged: ClassVar[bool] = False  # whether its Winograd domain is a tensor, and not scratch

    @property
    def lanes(self) -> int:
        return self.widths.gemm

    @property
    def points(self) -> int:
        return (TILES[self.kernel] + self.kernel - 1) ** 2

    def side(self, code: Function, args: Arguments, name: str, start: Pointer) -> Side:
        matrices = winograd(self.kernel)
        transform = matrices.inputs if name == "x" else matrices.outputs
        tile = TileCode(code, transform, getattr(self.widths, name), self.is_staged)
        return Side(args, name, tile, self.kernel, start)

    def sides(self, code: Function, args: Arguments) -> tuple[Side, Side]:
        return self.side(code, args, "x", code.scratch), self.side(code, args, "y", code.scratch)

    def weights_code(self, code: Function) -> TileCode:
        return TileCode(code, winograd(self.kernel).weights, self.lanes, self.is_staged)

    @contextmanager
    def groups(self, start: Int, args: Arguments) -> Iterator[tuple[Int, Int]]:
        """Yield the first tile and the number of tiles of each group of a task."""
        stop = (start + args["per_task"]).at_most(args["tiles"])
        with start.code.loop(start, stop, args["group"]) as first:
            yield first, (stop - first).at_most(args["group"])

    def store_taps(self, sums: Pointer, point: Int, taps: Pointer, size: Int) -> None:
        """Transform a vector of the weight gradient back to the taps, which are `size` apart."""
        code, side = sums.code, self.kernel

        def write(j: Int, column: Sequence[Vector]) -> None:
            for i, value in enumerate(column):
                (taps + (j + i * side) * size).store(value)

        columns = code.integer(0), code.integer(side)
        self.weights_code(code).from_winograd(sums, point, columns, write)

    def multiply(self, args: Arguments, source: Side, target: Side, point: Int, tiles: Int) -> None:
        GemmCall(
            a=source.at(point),
            b=args.pointer("weights") + point * args["weights_point"],
            c=target.at(point),
            rows=tiles,
            columns=target.row,
            depth=source.width,
            a_row=source.row,
            a_step=1,
            b_step=target.row,
            c_row=target.row,
        ).call(args.pointer("gemm"))


class StagedKernel(TiledKernel):
    is_staged = True


@dataclass(frozen=True)
class WinogradWeights(StagedKernel):
    """Transforms the weights, `size` of them at each tap, to the Winograd domain."""

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        size, side = arguments["size"], self.kernel
        with task_range(code, arguments["per_task"], size // self.lanes) as vector:
            taps = arguments.pointer("taps") + vector * self.lanes
            self.weights_code(code).to_winograd(
                lambda j: [(taps + (j + i * side) * size).load(self.lanes) for i in range(side)],
                (code.integer(0), code.integer(side)),
                arguments.pointer("weights") + vector * self.lanes,
                arguments["weights_point"],
            )


@dataclass(frozen=True)
class WinogradBackward(TiledKernel):
    """Computes both gradients from one transform of dy.

    A slot has whole images, and its own sum for dw. Each row of "assignments" gives a task its slot
    and its first channels of x and y. A launch may skip a gradient that the kernel has code for.
    """

    epilogue_spec: EpilogueSpec
    wants_dx: bool
    wants_dw: bool

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        x, y = self.sides(code, arguments)
        assignment = arguments.pointer("assignments", "i64") + code.task * 3
        slot, x_first, y_first = assignment[0], assignment[1], assignment[2]
        start, sums = slot * arguments["per_task"], code.scratch + arguments["sums_scratch"]
        with_dx, with_dw = arguments["with_dx"] > 0, arguments["with_dw"] > 0
        with self.groups(start, arguments) as (first, count):
            y.to_winograd(arguments.pointer("dy") + y_first, first, count)
            if self.wants_dw:  # transforming x again is cheaper than fetching it from memory
                with code.when(with_dw):
                    x.to_winograd(arguments.pointer("x") + x_first, first, count)
            with code.loop(0, self.points) as point:
                if self.wants_dw:
                    with code.when(with_dw):
                        GemmCall(
                            a=x.at(point),
                            b=y.at(point),
                            c=sums + point * arguments["sums_point"],
                            rows=x.width,
                            columns=y.row,
                            depth=count,
                            a_row=1,
                            a_step=x.row,
                            b_step=y.row,
                            c_row=y.row,
                            accumulate=first - start,
                        ).call(arguments.pointer("gemm"))
                if self.wants_dx:
                    with code.when(with_dx):
                        self.multiply(arguments, y, x, point, count)
            if self.wants_dx:
                with code.when(with_dx), code.loop(0, count) as tile:
                    x.add_tile(arguments.pointer("dx"), first + tile, tile, self.epilogue_spec)
        if self.wants_dw:
            inputs, step = arguments["all_inputs"], arguments["partials_row"]
            size = x.parts * inputs * step
            taps = arguments.pointer("partials") + slot * size * self.kernel**2 + y_first
            with code.when(with_dw), code.loop(0, x.width) as row:
                address = taps + (row // x.channels * inputs + row % x.channels + x_first) * step
                with code.loop(0, y.row, self.lanes) as column:
                    source = sums + row * y.row + column
                    self.store_taps(source, arguments["sums_point"], address + column, size)
