"""The kernels of Winograd convolution.

A task takes a few dozen tiles at a time through transform, product and inverse transform, so that
the transformed tiles never leave the core's cache. At each point they form a matrix, (tiles,
channels), and the products are calls of the micro-kernel.

A large kernel is cut into square parts. The input is transformed once for each, shifted to where
that part lies, and counts as so many more channels.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .epilogues import Finish, channel_vectors
from .gemm import Product
from .ir import Bit, Function, Int, Pointer, Vector
from .kernel import Arguments, Kernel
from .machine import Machine
from .transforms import TILES, TileCode, Transform, winograd
from .walk import task_range


@dataclass(frozen=True)
class _Tile:
    """Where a tile lies in one image of the input ("x") or the output ("y")."""

    image: Int
    number: Int  # within the image
    corner: Int  # its first pixel, counted through the batch; it may lie outside the image
    width: Int  # of the image
    rows: Sequence[Bit]  # which are inside
    columns: tuple[Int, Int]  # the range that is inside


class _Side:
    """The input or the output: its images, and the scratch that holds its tiles at the points."""

    def __init__(self, given: Arguments, name: str, tile: TileCode, kernel: int) -> None:
        self._code, self._given, self._name, self._tile = tile.code, given, name, tile
        self._kernel, self._cuts = kernel, given[f"{name}_cuts"]
        self.channels, self.pixel = given[f"{name}_channels"], given[f"{name}_pixel"]
        self.row, self.point = given[f"{name}_row"], given[f"{name}_point"]
        self.scratch = tile.code.scratch + given[f"{name}_scratch"]
        self.parts = self._cuts * self._cuts
        self.width = self.parts * self.channels  # of the matrix at a point

    def at(self, point: Int) -> Pointer:
        return self.scratch + point * self.point

    def locate(self, index: Int, part: Int) -> _Tile:
        given, side, step = self._given, self._tile.transform.side, TILES[self._kernel]
        image, number = index // given["image_tiles"], index % given["image_tiles"]
        height, width = given[f"{self._name}_height"], given[f"{self._name}_width"]
        top = number // given["row_tiles"] * step - given[f"{self._name}_top"]
        left = number % given["row_tiles"] * step - given[f"{self._name}_left"]
        top, left = top + part // self._cuts * self._kernel, left + part % self._cuts * self._kernel
        rows = [(top + i >= 0) & (top + i < height) for i in range(side)]
        columns = (0 - left).at_least(0), (width - left).at_most(side)
        return _Tile(image, number, (image * height + top) * width + left, width, rows, columns)

    def to_points(self, images: Pointer, first: Int, count: Int) -> None:
        with self._code.loop(0, count) as slot, self._code.loop(0, self.parts) as part:
            tile, lanes = self.locate(first + slot, part), self._tile.lanes
            rows = [
                inside.select(
                    images + (tile.corner + tile.width * i) * self.pixel,
                    self._given.pointer("zeros"),
                )
                for i, inside in enumerate(tile.rows)
            ]
            with channel_vectors(self.channels, lanes) as channel:
                self._tile.to_points(
                    lambda j: [(row + (j * self.pixel + channel)).load(lanes) for row in rows],
                    tile.columns,
                    self.scratch + slot * self.row + part * self.channels + channel,
                    self.point,
                )

    def from_points(
        self, tile: _Tile, slot: Int, column: Int, store: Callable[[Int, Vector], None]
    ) -> None:
        def write(j: Int, values: Sequence[Vector]) -> None:
            for i, (inside, value) in enumerate(zip(tile.rows, values, strict=True)):
                with self._code.when(inside):
                    store(tile.corner + tile.width * i + j, value)

        start = self.scratch + slot * self.row + column
        self._tile.from_points(start, self.point, tile.columns, write)


@dataclass(frozen=True)
class _TiledKernel(Kernel):
    kernel: int
    lanes: int

    @property
    def points(self) -> int:
        return (TILES[self.kernel] + self.kernel - 1) ** 2

    def sides(self, code: Function, given: Arguments) -> tuple[_Side, _Side]:
        matrices = winograd(self.kernel)
        return (
            _Side(given, "x", self.tile_code(code, matrices.inputs), self.kernel),
            _Side(given, "y", self.tile_code(code, matrices.outputs), self.kernel),
        )

    def tile_code(self, code: Function, transform: Transform) -> TileCode:
        return TileCode(code, transform, self.lanes)

    @contextmanager
    def groups(self, code: Function, given: Arguments) -> Iterator[tuple[Int, Int]]:
        """Yields the first tile and the number of tiles of each group of this task."""
        start = code.task * given["per_task"]
        stop = (start + given["per_task"]).at_most(given["tiles"])
        with code.loop(start, stop, given["group"]) as first:
            yield first, (stop - first).at_most(given["group"])

    def multiply(
        self, given: Arguments, source: _Side, target: _Side, point: Int, tiles: Int
    ) -> None:
        Product(
            a=source.at(point),
            b=given.pointer("weights") + point * given["weights_point"],
            c=target.at(point),
            rows=tiles,
            columns=target.width,
            depth=source.width,
            a_row=source.row,
            a_step=1,
            b_step=target.row,
            c_row=target.row,
        ).call(given.pointer("gemm"))


@dataclass(frozen=True)
class WinogradWeights(_TiledKernel):
    """Takes `size` weights at each tap to the points."""

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        size, side = arguments["size"], self.kernel
        with task_range(code, arguments["per_task"], size // self.lanes) as vector:
            taps = arguments.pointer("taps") + vector * self.lanes
            self.tile_code(code, winograd(side).weights).to_points(
                lambda j: [(taps + (j + i * side) * size).load(self.lanes) for i in range(side)],
                (code.integer(0), code.integer(side)),
                arguments.pointer("weights") + vector * self.lanes,
                arguments["weights_point"],
            )


@dataclass(frozen=True)
class WinogradForward(_TiledKernel):
    finish: Finish

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        x, y = self.sides(code, arguments)
        with self.groups(code, arguments) as (first, count):
            x.to_points(arguments.pointer("x"), first, count)
            with code.loop(0, self.points) as point:
                self.multiply(arguments, x, y, point, count)
            with code.loop(0, count) as slot:
                tile = y.locate(first + slot, code.integer(0))
                with channel_vectors(y.channels, self.lanes) as channel:

                    def store(pixel: Int, value: Vector) -> None:
                        place = arguments.pointer("y") + pixel * y.pixel + channel
                        place.store(self.finish.apply(arguments, value, pixel, channel))

                    y.from_points(tile, slot, channel, store)


@dataclass(frozen=True)
class WinogradBackward(_TiledKernel):
    """Both gradients from one transform of dy. A task has whole images, and its own sum for dw."""

    finish: Finish
    wants_dx: bool
    wants_dw: bool

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        x, y = self.sides(code, arguments)
        sums = code.scratch + arguments["sums_scratch"]
        with self.groups(code, arguments) as (first, count):
            y.to_points(arguments.pointer("dy"), first, count)
            if self.wants_dw:  # transforming x again is cheaper than fetching it from memory
                x.to_points(arguments.pointer("x"), first, count)
            with code.loop(0, self.points) as point:
                if self.wants_dw:
                    Product(
                        a=x.at(point),
                        b=y.at(point),
                        c=sums + point * arguments["sums_point"],
                        rows=x.width,
                        columns=y.channels,
                        depth=count,
                        a_row=1,
                        a_step=x.row,
                        b_step=y.row,
                        c_row=y.row,
                        accumulate=first - code.task * arguments["per_task"],
                    ).call(arguments.pointer("gemm"))
                if self.wants_dx:
                    self.multiply(arguments, y, x, point, count)
            if self.wants_dx:
                with code.loop(0, count) as slot:
                    self._add_tile(code, arguments, x, first + slot, slot)
        if self.wants_dw:
            self._store_sums(code, arguments, sums, x.width * y.row)

    def _add_tile(self, code: Function, given: Arguments, x: _Side, index: Int, slot: Int) -> None:
        """Neighbouring tiles overlap in dx, so an image is cleared first and finished last."""
        dx, area = given.pointer("dx"), given["x_height"] * given["x_width"]
        tile = x.locate(index, code.integer(0))
        pixels = tile.image * area, (tile.image + 1) * area
        with (
            code.when(tile.number.equals(0)),
            code.loop(*pixels) as pixel,
            channel_vectors(x.channels, self.lanes) as channel,
        ):
            (dx + pixel * x.pixel + channel).store(code.constant(0, self.lanes))

        with code.loop(0, x.parts) as part:
            shifted = x.locate(index, part)
            with code.loop(0, x.channels, self.lanes) as nominal:
                channel = nominal.at_most(x.channels - self.lanes)
                is_new = code.iota(self.lanes) >= (nominal - channel).splat(self.lanes)

                def add(pixel: Int, value: Vector) -> None:
                    place = dx + pixel * x.pixel + channel
                    place.store(place.load(self.lanes) + value.where(is_new, 0))

                x.from_points(shifted, slot, part * x.channels + channel, add)

        if self.finish.steps:
            with (
                code.when(tile.number.equals(given["image_tiles"] - 1)),
                code.loop(*pixels) as pixel,
            ):
                start = dx + pixel * x.pixel
                self.finish.apply_in_place(given, start, pixel, (0, x.channels), self.lanes)

    def _store_sums(self, code: Function, given: Arguments, sums: Pointer, size: Int) -> None:
        side = self.kernel
        with code.loop(0, size, self.lanes) as offset:
            taps = given.pointer("partials") + code.task * size * side**2 + offset

            def write(j: Int, column: Sequence[Vector]) -> None:
                for i, value in enumerate(column):
                    (taps + (j + i * side) * size).store(value)

            self.tile_code(code, winograd(side).weights).from_points(
                sums + offset, given["sums_point"], (code.integer(0), code.integer(side)), write
            )
