"""Outer loops whose number, sizes and strides are given at run time.

A kernel works on one unit at a time, such as a block of rows. The loop nest iterates over the units
of a task, and gives the kernel each operand's offset for the current one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from ...ir.geometry import divide_up
from ...ir.tensor import Tensor
from .kernel import Argument, Arguments
from .llvm_ir import Function, Int, Variable


@dataclass(slots=True)
class Axis:
    """A loop, and the stride by which an iteration moves each named offset. Others stay fixed."""

    extent: int
    strides: Mapping[str, int]
    is_batch: bool = False

    def __getitem__(self, name: str) -> int:
        return self.strides.get(name, 0)

    def blocks(self, size: int, /, **others: int) -> Axis:
        """Return the loop over blocks of `size` iterations, with the extra strides `others`."""
        strides = {name: stride * size for name, stride in self.strides.items()}
        return Axis(divide_up(self.extent, size), strides | others)


ONCE = Axis(1, {})


def axes_of(tensors: Mapping[str, Tensor], order: Sequence[int]) -> list[Axis]:
    """Return the loops over tensors of one shape, merging axes that are contiguous in all.

    Axes of size 1 are dropped, except the first, so that a batch of one uses the same kernels.
    """
    shape = next(iter(tensors.values())).shape
    axes = [
        Axis(shape[a], {name: tensor.strides[a] for name, tensor in tensors.items()}, a == 0)
        for a in order
    ]
    return merged([axis for axis in axes if axis.extent > 1 or axis.is_batch])


def merged(axes: Sequence[Axis]) -> list[Axis]:
    result: list[Axis] = []
    for inner in axes:
        outer = result[-1] if result else None
        if outer and all(outer[name] == inner[name] * inner.extent for name in inner.strides):
            is_batch = outer.is_batch or inner.is_batch
            result[-1] = Axis(outer.extent * inner.extent, inner.strides, is_batch)
        else:
            result.append(inner)
    return result


@dataclass(slots=True)
class LoopNest:
    """Loops over `axes`, slowest first, split into tasks of `per_task` consecutive units."""

    axes: Sequence[Axis]
    per_task: int

    @property
    def units(self) -> int:
        return prod(axis.extent for axis in self.axes)

    @property
    def tasks(self) -> int:
        return divide_up(self.units, self.per_task)

    def arguments(self, names: Sequence[str]) -> dict[str, Argument]:
        # Leaving out a loop whose extent is symbolic would add a guard.
        loops = [x for x in reversed(self.axes) if type(x.extent) is not int or x.extent > 1]
        table = tuple(x for axis in loops for x in (axis.extent, *(axis[n] for n in names)))
        return {"nest": table, "loops": len(loops), "units": self.units, "per_task": self.per_task}


@contextmanager
def task_range(code: Function, per_task: Int, count: Int) -> Iterator[Int]:
    first = code.task * per_task
    with code.loop(first, (first + per_task).at_most(count)) as index:
        yield index


@contextmanager
def iterate_nest(
    code: Function, arguments: Arguments, names: Sequence[str]
) -> Iterator[dict[str, Int]]:
    """Loop over this task's units, and yield the offsets by the names given to `LoopNest`."""
    with task_range(code, arguments["per_task"], arguments["units"]) as unit:
        rest = Variable(unit)
        offsets = {name: Variable(code.integer(0)) for name in names}
        with code.loop(0, arguments["loops"]) as number:
            row = arguments.pointer("nest", "i64") + number * (len(names) + 1)
            index = rest.value % row[0]
            rest.value //= row[0]
            for column, offset in enumerate(offsets.values(), 1):
                offset.value += index * row[column]
        yield {name: offset.value for name, offset in offsets.items()}
