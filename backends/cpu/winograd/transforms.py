"""Winograd's transform matrices, and code that applies one to both axes of a tile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ..codegen.llvm_ir import Function, Int, Pointer, Vector

TILES = {3: 4, 4: 5, 5: 4}
"""The side of an output tile for each kernel side. Larger tiles lose too much precision."""

# The interpolation points: zero, then pairs of opposite sign. The point at infinity comes last.
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_AHEAD = 64  # floats


@dataclass(frozen=True)
class Transform:
    """A matrix with a row per point. It maps to the Winograd domain, and its transpose back."""

    matrix: NDArray[np.float64]

    @property
    def points(self) -> int:
        return len(self.matrix)

    @property
    def side(self) -> int:
        return len(self.matrix[0])

    def to_winograd(self, line: Sequence[Vector]) -> list[Vector]:
        values = [_dot(self.matrix[0], line)]
        for even, odd in self._halves():
            first, second = _dot(even, line), _dot(odd, line)
            values += [first + second, first - second]
        return [*values, _dot(self.matrix[-1], line)]

    def from_winograd(self, line: Sequence[Vector]) -> list[Vector]:
        rows, values = [self.matrix[0], self.matrix[-1]], [line[0], line[-1]]
        for halves, plus, minus in zip(self._halves(), line[1:-1:2], line[2:-1:2], strict=True):
            rows += halves
            values += [plus + minus, plus - minus]
        return [_dot(column, values) for column in np.transpose(rows)]

    def _halves(self) -> list[list[NDArray[np.float64]]]:
        """Split the rows of opposite points into even and odd parts, which saves half the work."""
        pairs = zip(self.matrix[1:-1:2], self.matrix[2:-1:2], strict=True)
        return [[(plus + minus) / 2, (plus - minus) / 2] for plus, minus in pairs]


@dataclass(frozen=True)
class Winograd:
    """y = outputs.from_points(weights.to_points(w) * inputs.to_points(x)), on each axis."""

    inputs: Transform
    weights: Transform
    outputs: Transform


@cache
def winograd(kernel: int) -> Winograd:
    tile = TILES[kernel]
    count = tile + kernel - 1
    points = np.array(_POINTS[: count - 1], float)
    inputs, weights, outputs = (np.zeros((count, side)) for side in (count, kernel, tile))
    for row, point in enumerate(points):
        others = np.delete(points, row)
        inputs[row, :-1] = np.poly(others)[::-1]
        weights[row] = point ** np.arange(kernel) / np.prod(point - others)
        outputs[row] = point ** np.arange(tile)
    inputs[-1] = np.poly(points)[::-1]
    weights[-1, -1] = outputs[-1, -1] = 1
    return Winograd(Transform(inputs), Transform(weights), Transform(outputs))


def _dot(coefficients: NDArray[np.float64], vectors: Sequence[Vector]) -> Vector:
    terms = [(float(c), v) for c, v in zip(coefficients, vectors, strict=True) if abs(c) > 1e-12]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, vector in rest:
        if abs(factor) == 1:
            total = total + vector if factor > 0 else total - vector
        else:
            total = vector.multiply_add(factor, total)
    return total


@dataclass(frozen=True)
class TileCode:
    """Emits the transform of one tile, with a vector of channels at each position.

    In the Winograd domain, element (i, j) lies `(i * points + j) * stride` from the start. On the
    other side, the caller reads or writes a column at a time, and may skip those beyond the image.
    """

    code: Function
    transform: Transform
    lanes: int
    prefetches: bool = False  # for a Winograd domain that is not in the cache

    def to_winograd(
        self,
        read: Callable[[Int], Sequence[Vector]],
        columns: tuple[Int, Int],
        start: Pointer,
        stride: Int,
    ) -> None:
        points, side, between = self.transform.points, self.transform.side, self._between()
        with self.code.loop(0, side) as j:
            inside = (j >= columns[0]) & (j < columns[1])
            with self.code.when(inside):
                self._store(between + j * self.lanes, self.transform.to_winograd(read(j)), side)
            with self.code.when(~inside):
                self._store(
                    between + j * self.lanes, [self.code.constant(0, self.lanes)] * points, side
                )
        with self.code.loop(0, points) as i:
            line = self._load(between + i * (side * self.lanes), side, 1)
            row = start + i * (stride * points)
            for point, value in enumerate(self.transform.to_winograd(line)):
                self._touched(row + stride * point).store(value)

    def from_winograd(
        self,
        start: Pointer,
        stride: Int,
        columns: tuple[Int, Int],
        write: Callable[[Int, Sequence[Vector]], None],
    ) -> None:
        points, side, between = self.transform.points, self.transform.side, self._between()
        with self.code.loop(0, points) as i:
            row = start + i * (stride * points)
            line = [self._touched(row + stride * j).load(self.lanes) for j in range(points)]
            self._store(between + i * (side * self.lanes), self.transform.from_winograd(line), 1)
        with self.code.loop(*columns) as j:
            write(
                j, self.transform.from_winograd(self._load(between + j * self.lanes, points, side))
            )

    def _touched(self, address: Pointer) -> Pointer:
        if self.prefetches:  # Hardware cannot follow as many streams as a tile has points.
            (address + _AHEAD).prefetch()
        return address

    def _between(self) -> Pointer:
        return self.code.stack("float", self.transform.points * self.transform.side * self.lanes)

    def _load(self, start: Pointer, count: int, step: int) -> list[Vector]:
        return [(start + n * step * self.lanes).load(self.lanes) for n in range(count)]

    def _store(self, start: Pointer, vectors: Sequence[Vector], step: int) -> None:
        for n, vector in enumerate(vectors):
            (start + n * step * self.lanes).store(vector)
