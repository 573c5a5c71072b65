"""The host side of walk.cuh, which takes a thread of a map or reduction through its elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...ir.formula import Formula
from ...ir.geometry import divide_up
from ...ir.tensor import Tensor
from .alignment import LANES, is_aligned
from .formulas import operands_of, print_formula
from .index_space import IndexSpace
from .kernel import Kernel, Pointer, Struct

_MAX_VECTORS = 24  # of a formula's operands and results. More would not fit the registers.


def lanes_for(formula: Formula) -> int:
    """Return the lanes of a thread. They shape the code, so they do not depend on any size."""
    return LANES if len(formula.operands) + len(formula.outputs) <= _MAX_VECTORS else 1


@dataclass(frozen=True)
class Walk:
    """
    Attributes:
        lanes: How many elements of the fastest axis a thread takes at once.
        is_wide: Whether those are neighbours. If not, neighbouring threads take neighbours.
        axis: Along which of the first two axes a thread moves from round to round.
        jump: The number of threads on that axis, if each has more than one round.
    """

    space: IndexSpace
    lanes: int = 1
    is_wide: bool = True
    axis: int = 0
    jump: int | None = None

    @staticmethod
    def over(space: IndexSpace, lanes: int, leaders: Sequence[Tensor], *others: IndexSpace) -> Walk:
        """Return a walk of one round, which is wide if all `leaders` can then move as vectors."""
        wide = Walk(space, lanes)
        is_whole = space.padded_sizes[0] % lanes == 0
        is_wide = is_whole and all(wide.is_vector(view, *others) for view in leaders)
        return replace(wide, is_wide=is_wide)

    def is_vector(self, view: Tensor, *others: IndexSpace) -> bool:
        """Return whether a thread's lanes of `view` are one aligned vector, all over `others`."""
        first, *strides = [x for space in (self.space, *others) for x in space.steps(view)]
        is_contiguous = self.is_wide and first == 1
        return self.lanes == 1 or (is_contiguous and is_aligned(view, self.lanes, strides))

    def extent(self, axis: int) -> int:
        """Return how many threads an axis would need in one round."""
        return divide_up(self.space.padded_sizes[axis], 1 if axis else self.lanes)

    def moving(self, axis: int, jump: int) -> Walk:
        return replace(self, axis=axis, jump=jump) if jump < self.extent(axis) else self

    @property
    def rounds(self) -> int:
        return divide_up(self.extent(self.axis), self.jump) if self.jump else 1

    @property
    def threads(self) -> IndexSpace:
        sizes = [self.extent(axis) for axis in range(len(self.space.sizes))]
        if self.jump:
            sizes[self.axis] = self.jump
        return replace(self.space, sizes=tuple(sizes))

    def strides(self, view: Tensor) -> list[int]:
        """Return how far apart the first elements of neighbouring threads lie, on each axis."""
        first, *others = self.space.steps(view)
        return [first * self.lanes if self.is_wide else first, *others]

    def lane_step(self, view: Tensor) -> int:
        spacing = 1 if self.is_wide else self.extent(0)
        return self.space.steps(view)[0] * spacing if self.space.padded_sizes[0] > 1 else 0

    def round_step(self, view: Tensor) -> int:
        return self.strides(view)[self.axis] * (self.jump or 0)

    def offset(self, kernel: Kernel, name: str, view: Tensor, start: str) -> str:
        """Return the code for the offset in `view` of the `Start` that is called `start`."""
        strides = Struct(f"Strides<{self.space.capacity}>", steps=self.strides(view))
        return f"{kernel.declare(f'{name}_{start}', strides)}.offset({start}.coordinates)"

    def struct(self) -> Struct:
        extent, width = self.extent(self.axis), self.space.padded_sizes[0]
        lanes, rest = (LANES, 0) if self.is_wide else divmod(width, self.extent(0))
        return Struct(
            f"Walk<{self.space.capacity}>",
            threads=self.threads.struct(),
            is_wide=self.is_wide,
            lanes=lanes,
            with_another=rest,
            moves_on_second=self.axis,
            jump=np.uint32(self.jump or extent),
            limit=np.uint32(extent),
        )


@dataclass(frozen=True)
class Traversal:
    """The walks that together cover a formula's shape, by the names of their starts in the code.

    `across` is the one that has the lanes, and `along` the one that has the rounds.
    """

    walks: dict[str, Walk]
    across: str
    along: str

    def is_vector(self, view: Tensor) -> bool:
        others = (walk.space for name, walk in self.walks.items() if name != self.across)
        return self.walks[self.across].is_vector(view, *others)

    def can_move(self, formula: Formula, axis: int) -> bool:
        """Return whether each loaded operand is a vector, or stays the same along `axis`."""
        space = self.walks[self.along].space
        loaded = [formula.operands[number] for number in operands_of(formula, "load")]
        return self.walks[self.across].is_wide and all(
            self.is_vector(view) or space.steps(view)[axis] == 0 for view in loaded
        )

    def offset(self, kernel: Kernel, name: str, view: Tensor) -> str:
        return " + ".join(walk.offset(kernel, name, view, x) for x, walk in self.walks.items())

    def steps(self, kernel: Kernel, name: str, view: Tensor, round_step: int | None = None) -> str:
        """Declare the `Steps` of `view`."""
        if round_step is None:
            round_step = self.walks[self.along].round_step(view)
        lane_step = self.walks[self.across].lane_step(view)
        return kernel.declare(f"{name}_steps", Struct("Steps", lane=lane_step, round=round_step))

    def print_formula(
        self, kernel: Kernel, formula: Formula, whole: Tensor | None = None
    ) -> Rounds:
        """Declare the operands. The code needs `lanes`, `lane` and `round` to be defined.

        Args:
            whole: A tensor whose buffer the kernel reads outside the operands' views.
        """
        setup, loads = list[str](), list[str]()
        lanes, along = self.walks[self.across].lanes, self.walks[self.along]
        for number in operands_of(formula, "load"):
            name, view = f"operand{number}", formula.operands[number]
            # A step of 0 keeps the values in registers. Any other makes each round load a vector.
            step = along.round_step(view) if along.jump else lanes * self.is_vector(view)
            is_whole = whole is not None and view.buffer is whole.buffer
            kernel.declare(name, Pointer(view, whole_buffer=is_whole, lanes=lanes if step else 1))
            first = f"{name} + ({self.offset(kernel, name, view)})"
            steps = self.steps(kernel, name, view, step)
            setup.append(f"Reader reader{number}({first}, {steps}, lanes);")
            loads.append(f"reader{number}.advance();")
        for function in ("gather", "position"):
            for number in operands_of(formula, function):
                name, view = f"{function}{number}", formula.operands[number]
                is_gathered = function == "gather"
                kernel.declare(
                    name, Pointer(view, whole_buffer=True) if is_gathered else view.offset
                )
                self.steps(kernel, name, view)
                setup.append(f"const int {name}_first = {self.offset(kernel, name, view)};")

        def access(function: str, number: int, distance: str) -> str:
            name = f"{function}{number}"
            offset = f"{name}_first + round * {name}_steps.round"
            offset += f" + lanes.at[lane] * {name}_steps.lane"
            if function == "load":
                return f"reader{number}.values.at[lane]"
            return f"{name}[{offset} + {distance}]" if distance else f"{name} + {offset}"

        return Rounds(setup, loads, *print_formula(kernel, formula, access))


@dataclass(frozen=True)
class Rounds:
    """The code of a formula: before the rounds, at the start of each, and for each lane."""

    setup: list[str]
    loads: list[str]
    statements: list[str]
    outputs: list[str]
