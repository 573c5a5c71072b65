"""Cuts recordings into windows, and long recordings into blocks that share no sample."""

from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from .table import Rows

MAX_VALUES = 1 << 30
_BLOCKS = 8  # for each class, if its stretches are long enough


@dataclass(frozen=True)
class Windows:
    size: int
    stride: int
    starts: Rows
    stretches: Rows  # the number of the unbroken stretch of rows in which each window lies

    @staticmethod
    def of(
        is_break: NDArray[np.bool_], is_usable: NDArray[np.bool_], size: int, stride: int
    ) -> "Windows":
        """Fill each stretch of usable rows from its start. A break starts a new stretch."""
        firsts = np.flatnonzero(is_break | np.diff(is_usable, prepend=False))
        lengths = np.diff(firsts, append=len(is_break)) * is_usable[firsts]
        counts = np.maximum((lengths - size) // stride + 1, 0)
        stretches = np.repeat(np.arange(len(firsts)), counts)
        starts = firsts[stretches] + _places_in_runs(counts) * stride
        return Windows(size, stride, starts, stretches)

    def __getitem__(self, kept: NDArray[np.bool_]) -> "Windows":
        return Windows(self.size, self.stride, self.starts[kept], self.stretches[kept])

    @property
    def covered(self) -> int:
        """The number of rows that are in some window."""
        return int(np.minimum(np.diff(self.starts), self.size).sum()) + self.size

    def cut(self, values: NDArray[np.float32], name: str) -> NDArray[np.float32]:
        """Return an array of (windows, steps, channels) from one of (rows, channels)."""
        if len(self.starts) * self.size * values.shape[1] > MAX_VALUES:
            raise CupressoError(
                f"{name}: its {len(self.starts):,} windows would take more than "
                f"{MAX_VALUES >> 28} GiB. Give a larger --stride."
            )
        views = np.lib.stride_tricks.sliding_window_view(values, self.size, axis=0)
        return np.ascontiguousarray(views.swapaxes(1, 2)[self.starts])

    def blocks(self, classes: NDArray[np.intp]) -> tuple[Rows, NDArray[np.bool_]]:
        """Return each window's block, and whether it is kept.

        The first windows of a block overlap the block before, and are not kept.
        """
        overlap = ceil(self.size / self.stride) - 1
        _, firsts, counts = np.unique(self.stretches, return_index=True, return_counts=True)
        shares = counts / np.bincount(classes)[classes[firsts]]
        # A block loses at most half of its windows.
        parts = np.minimum(np.round(shares * _BLOCKS), counts // max(2 * overlap, 1)).clip(1)
        places = _places_in_runs(counts)
        own = places * np.repeat(parts, counts) // np.repeat(counts, counts)
        blocks = np.cumsum((places == 0) | (np.diff(own, prepend=0) != 0)) - 1
        return blocks, (own == 0) | (_places_in_runs(np.bincount(blocks)) >= overlap)


def _places_in_runs(counts: Rows) -> Rows:
    """Count from 0 in each run, so that the lengths 2 and 3 give 0, 1, 0, 1, 2."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts))
