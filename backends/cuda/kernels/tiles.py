"""The tiles of a GEMM. All add in the same order, so the choice changes no result."""

from enum import Enum
from typing import NamedTuple

from ...ir.geometry import divide_up


class Method(Enum):
    """How a tile is multiplied, by the name of the struct that does it."""

    FLOAT32 = "FloatSums"
    TENSOR_CORES = "TensorSums"


class Tile(NamedTuple):
    """The outputs of one block."""

    rows: int
    columns: int

    @property
    def area(self) -> int:
        return self.rows * self.columns

    @property
    def is_large(self) -> bool:
        return self.area > MEDIUM.area

    def covering(self, rows: int, columns: int) -> int:
        """Return how many tiles cover a matrix."""
        return divide_up(rows, self.rows) * divide_up(columns, self.columns)

    def warp(self, method: Method) -> "Tile":
        """Return the outputs of one warp. The more it has, the more use it makes of each load."""
        if method is Method.TENSOR_CORES:
            return Tile(64, 64) if self.is_large else Tile(32, 32)
        if self.is_large:
            return Tile(64, 32)
        return Tile(32, 32) if self == MEDIUM else Tile(32, 16)

    def threads(self, method: Method) -> int:
        return 32 * self.area // self.warp(method).area


NARROW, MEDIUM, WIDE = Tile(64, 32), Tile(64, 64), Tile(64, 128)
TILES = (Tile(128, 128), Tile(128, 64), WIDE, MEDIUM, NARROW, Tile(32, 64), Tile(32, 32))
