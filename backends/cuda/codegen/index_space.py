"""The host side of common.cuh, which maps a kernel's flat index to tensor coordinates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from ...ir.expr import Shape
from ...ir.tensor import Tensor
from .kernel import Struct, indexable

# Every kernel has room for this many axes, so that it is the same kernel when fewer are needed.
_MIN_CAPACITY = 4


def divisor(value: int) -> Struct:
    """Express division by `value` as a multiply and a shift (Granlund and Montgomery, 1994)."""
    # NumPy's integers would overflow below. An empty axis, such as no taps, is never divided by.
    value = max(int(value), 1)
    shift = (value - 1).bit_length()
    multiplier = 2**32 * (2**shift - value) // value + 1
    return Struct("Divisor", value=value, multiplier=np.uint32(multiplier), shift=shift)


def power_of_two(count: int) -> int:
    """Round `count` up to a power of two."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class IndexSpace:
    """The axes that a kernel iterates over, fastest first. Each may merge several tensor axes."""

    sizes: Shape
    axes: Shape  # the fastest tensor axis within each merged axis

    @staticmethod
    def over(axes: Iterable[int], views: Sequence[Tensor]) -> IndexSpace:
        """Merge `axes`, given slowest first, wherever they are contiguous in all `views`."""
        sizes: list[int] = []
        firsts: list[int] = []
        for axis in reversed(list(axes)):
            size = views[0].shape[axis]
            if size == 1:
                continue
            if sizes and all(v.strides[axis] == v.strides[firsts[-1]] * sizes[-1] for v in views):
                sizes[-1] *= size
            else:
                sizes.append(size)
                firsts.append(axis)
        indexable(prod(sizes))
        return IndexSpace(tuple(sizes), tuple(firsts))

    @property
    def count(self) -> int:
        return prod(self.sizes)

    @property
    def capacity(self) -> int:
        return max(len(self.sizes), _MIN_CAPACITY)

    @property
    def padded_sizes(self) -> list[int]:
        return [*self.sizes, *[1] * self.capacity][: self.capacity]

    def steps(self, view: Tensor) -> list[int]:
        """Return the view's stride on each axis, with zeros up to the capacity."""
        return [*(view.strides[axis] for axis in self.axes), *[0] * self.capacity][: self.capacity]

    def struct(self) -> Struct:
        return Struct(
            f"IndexSpace<{self.capacity}>",
            count=self.count,
            rank=len(self.sizes),
            sizes=[divisor(size) for size in self.padded_sizes[:-1]],
        )
