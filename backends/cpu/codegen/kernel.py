"""Kernels, which are compiled once, and launches, which give them sizes and memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from numpy.typing import NDArray

from ...ir.geometry import divide_up
from ...ir.ops import Op
from ...ir.sizes import Size, larger
from ...ir.tensor import Tensor
from ..machine import Machine
from .llvm_ir import BFLOAT16, Function, Int, Pointer, Vector

TASKS = 16  # the number of tasks to aim for in a launch


class Kernel(ABC):
    """A frozen dataclass of everything that the code depends on. Its repr is the cache key.

    Sizes and strides are arguments, so a new batch or image size compiles nothing.
    """

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is Size:  # Code is compiled for one value.
                vars(self)[name] = int(value)

    @abstractmethod
    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        """Generate the code of one task."""


Table: TypeAlias = NDArray[Any] | tuple[int, ...] | partial[NDArray[Any]]
"""A table that depends on sizes is a tuple of them, or a function to call once they are bound."""

Argument: TypeAlias = int | float | Tensor | Table | Kernel
"""A tensor, a table or a kernel is passed as its address, a float as the bits of a float32."""


class Arguments:
    """A kernel's view of its block of 64-bit arguments.

    Args:
        bfloat16: The names of the tensors of that type. Their pointers convert as they load and
            store, so one kernel's source serves both types.
    """

    def __init__(self, code: Function, names: Sequence[str], bfloat16: Sequence[str] = ()) -> None:
        self._code, self.bfloat16 = code, bfloat16
        self._slots = {name: slot for slot, name in enumerate(names)}
        self._loaded: dict[str, Int] = {}

    def __getitem__(self, name: str) -> Int:
        if name not in self._loaded:
            with self._code.at_entry():
                self._loaded[name] = self._code.block[self._slots[name]]
        return self._loaded[name]

    def pointer(self, name: str, element: str = "float") -> Pointer:
        return self[name].as_pointer(BFLOAT16 if name in self.bfloat16 else element)

    def real(self, name: str, lanes: int) -> Vector:
        """Return a float argument, broadcast to each lane."""
        return self[name].splat(lanes).convert("bitcast", "float")


@dataclass(frozen=True, eq=False)
class Launch(Op):
    """A kernel and its arguments. Tasks run in any order, so sums are split by shape alone."""

    kernel: Kernel
    arguments: Mapping[str, Argument]
    tasks: int
    results: Sequence[str]  # the names of the arguments that it writes, where present
    scratch: int = 0  # floats, private to the thread that runs a task

    @property
    def title(self) -> str:
        return type(self.kernel).__name__

    def _tensors(self, written: bool) -> list[Tensor]:
        """Return the tensors. All count as read, since a kernel may read what it writes."""
        args = [self.arguments.get(x) for x in self.results] if written else self.arguments.values()
        return [argument for argument in args if isinstance(argument, Tensor)]


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def even_block(count: int, limit: int, multiple: int = 1) -> int:
    """Return a size near `limit` that cuts `count` into nearly equal blocks."""
    return round_up(divide_up(count, divide_up(count, larger(limit, 1))), multiple)
