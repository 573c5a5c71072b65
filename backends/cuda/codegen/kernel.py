"""Writes a kernel's entry point and collects its arguments, so that the two cannot disagree.

CuPy checks neither the count nor the types of a kernel's arguments. Here each parameter is declared
from the value that it will get, and the C++ compiler checks the rest: the entry point fills the
structs of the .cuh files field by field, by name. Values never appear in the source.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import NamedTuple, TypeAlias

import numpy as np

from ....errors import CupressoError
from ...ir.geometry import divide_up
from ...ir.ops import Op
from ...ir.tensor import Buffer, DType, Tensor

THREADS = 256
"""The default number of threads in a block."""

# Kernels index with 32 bits. The margin is for the threads of a last block that have no element.
_MAX_ELEMENTS = 2**31 - 2**20
MAX_PARAMETER_BYTES = 4096
_PRONE_TO_SPILL = ("gemm", "fused_group", "convolve_depthwise")
ELEMENT_TYPES = {
    DType.REAL: "float",
    DType.BFLOAT16: "bfloat16",
    DType.INT: "int",
    DType.BYTE: "unsigned char",
}


@dataclass(frozen=True)
class Pointer:
    """The address of a tensor's first element. A bare Tensor stands for a read-only one."""

    tensor: Tensor
    writable: bool = False
    whole_buffer: bool = False  # whether the kernel accesses elements outside the view
    lanes: int = 1  # the elements that each access moves


@dataclass(frozen=True)
class Unused:
    """A pointer that this launch never follows, though other launches of its kernel do."""

    dtype: DType
    writable: bool = False


class Struct:
    """A value of a C++ struct, with the fields in the order of their declaration."""

    def __init__(self, type_name: str, /, **fields: Value) -> None:
        self.type_name = type_name
        self.fields = fields


Value: TypeAlias = "int | float | np.uint32 | Tensor | Pointer | Unused | Struct | Sequence[Value]"


class Region(NamedTuple):
    """The elements of a buffer that a kernel may touch through one pointer."""

    buffer: Buffer
    start: int
    stop: int
    pointer: Pointer

    @property
    def writable(self) -> bool:
        return self.pointer.writable

    def conflicts(self, other: Region) -> bool:
        overlaps = (
            self.buffer is other.buffer and self.start < other.stop and other.start < self.stop
        )
        return overlaps and (self.writable or other.writable)


@dataclass(frozen=True, eq=False)
class Launch(Op):
    """A kernel and its arguments. With no `blocks`, it is only compiled, for other input sizes."""

    name: str
    blocks: int
    threads: int
    arguments: tuple[Region | np.generic, ...]
    parameters: tuple[str, ...]  # their declarations
    body: tuple[str, ...]  # It reads its block index from `block`.
    headers: tuple[str, ...]
    functions: tuple[str, ...] = ()  # device functions that precede the entry point
    serial_blocks: int = 0  # of fused kernels, which one block runs one after another

    @cached_property
    def regions(self) -> list[Region]:
        return [value for value in self.arguments if isinstance(value, Region)]

    @property
    def parameter_bytes(self) -> int:
        """Return an upper bound: a pointer takes 8 bytes, and up to 4 more for alignment."""
        return 4 * len(self.arguments) + 8 * len(self.regions)

    @cached_property
    def source(self) -> str:
        # Told of no number of blocks, the compiler may spill a few registers to fit one more.
        bounds = f"{self.threads}, 1" if self.name in _PRONE_TO_SPILL else self.threads
        lines = [
            # Joined here because CuPy's cache would not notice a change in an included file.
            *map(_read_header, self.headers),
            *self.functions,
            f'extern "C" __global__ void __launch_bounds__({bounds}) {self.name}(',
            ",\n".join(f"    {parameter}" for parameter in self.parameters) + ") {",
            "  [[maybe_unused]] const int block = blockIdx.x;",
            *(f"  {line}" for line in self.body),
            "}\n",
        ]
        return "\n".join(lines)

    def _tensors(self, written: bool) -> list[Tensor]:
        regions = [region for region in self.regions if region.writable == written and region.stop]
        return [Tensor(x.buffer, (x.stop - x.start,), (1,), x.start) for x in regions]


class Kernel:
    """Builds a kernel's entry point, which calls into the .cuh files `headers`."""

    def __init__(self, name: str, *headers: str, threads: int = THREADS) -> None:
        self._name = name
        self._headers = ("common.cuh", "ptx.cuh", "vectors.cuh", *headers)
        self._threads = threads
        self._parameters: list[str] = []
        self._arguments: list[Region | np.generic] = []
        self._body: list[str] = []

    def declare(self, name: str, value: Value) -> str:
        """Declare `value` as a local constant fed by run-time arguments, and return its name."""
        self.write(f"const auto {name} = {self._expression(f'{name}_', value)};")
        return name

    def write(self, *lines: str) -> None:
        self._body += lines

    def define(self, name: str, parameters: str, lines: Sequence[str]) -> None:
        """Add a local function that can use everything declared so far."""
        self.write(f"const auto {name} = [&]({parameters}) {{", *(f"  {x}" for x in lines), "};")

    def launch(self, blocks: int) -> Launch:
        code = tuple(self._parameters), tuple(self._body), self._headers
        launch = Launch(self._name, indexable(blocks), self._threads, (*self._arguments,), *code)
        if launch.parameter_bytes > MAX_PARAMETER_BYTES:
            raise CupressoError(
                f"one operation needs {launch.parameter_bytes} bytes of arguments, but a GPU "
                f"kernel takes {MAX_PARAMETER_BYTES}. Give the layer fewer bottoms."
            )
        return launch

    def launch_for_each(self, count: int) -> Launch:
        """Return a launch with one thread for each of `count` elements."""
        return self.launch(divide_up(indexable(count), self._threads))

    def _expression(self, path: str, value: Value) -> str:
        match value:
            case Struct():
                fields = (
                    f".{field} = {self._expression(f'{path}{field}_', item)}"
                    for field, item in value.fields.items()
                )
                return f"{value.type_name}{{{', '.join(fields)}}}"
            case list() | tuple():
                items = (self._expression(f"{path}{n}_", item) for n, item in enumerate(value))
                return f"{{{', '.join(items)}}}"
            case Tensor():
                return self._pointer(path, Pointer(value))
            case Pointer():
                return self._pointer(path, value)
            case Unused():
                nothing = Tensor(Buffer(0, value.dtype, persistent=True), (0,), (1,))
                return self._pointer(path, Pointer(nothing, value.writable))
            case np.unsignedinteger():
                return self._parameter("unsigned", path, np.uint32(int(value)))
            case int() | np.signedinteger():
                if not -(2**31) <= value < 2**31:
                    raise OverflowError(f"expected 32 bits for {path[:-1]} but got {value}")
                return self._parameter("int", path, np.int32(value))
            case float():
                with np.errstate(over="ignore"):
                    return self._parameter("float", path, np.float32(value))
        raise TypeError(
            f"expected a kernel argument for {path[:-1]} but got {type(value).__name__}"
        )

    def _pointer(self, path: str, pointer: Pointer) -> str:
        tensor = pointer.tensor
        span = tensor.span
        if pointer.whole_buffer or not span:
            span = range(tensor.buffer.size)
        indexable(len(span))
        constness = "" if pointer.writable else "const "
        region = Region(tensor.buffer, span.start, span.stop, pointer)
        start = self._parameter(f"{constness}{ELEMENT_TYPES[tensor.buffer.dtype]}*", path, region)
        # With a negative stride, the first element is not the lowest.
        if not pointer.whole_buffer and min(tensor.strides, default=0) >= 0:
            return start
        return f"{start} + {self._expression(f'{path}origin_', tensor.offset - span.start)}"

    def _parameter(self, type_name: str, name: str, argument: Region | np.generic) -> str:
        self._parameters.append(f"{type_name} {name}")
        self._arguments.append(argument)
        return name


def indexable(count: int) -> int:
    """Return `count`, or raise an error if a kernel cannot index that many elements."""
    if count > _MAX_ELEMENTS:
        raise CupressoError(
            f"an operation covers {count:,} elements, but GPU kernels index at most "
            f"{_MAX_ELEMENTS:,}. Lower batch_size or the size of the input."
        )
    return count


@cache
def _read_header(name: str) -> str:
    return files("cupresso.backends.cuda.kernels").joinpath(name).read_text(encoding="utf-8")
