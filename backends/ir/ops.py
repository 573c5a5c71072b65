"""The primitives, as records. A back end implements these and knows no layer.

Activations of convolution and pooling are (batch, channels, *spatial), dense and channels-last.
Weights and their gradients are dense and row-major. No tensor in an operation is empty.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cache
from typing import Any, cast

from numpy.typing import NDArray

from .expr import Expr, Shape
from .formula import Formula, tensors
from .geometry import ConvGeometry, Window
from .sizes import nodes_in
from .speed import cached_property
from .tensor import POSITIONS, Buffer, DType, Tensor

WRITTEN = {"written": True}
"""The metadata that marks a field of an operation as an output."""


@dataclass(frozen=True, eq=False)
class Op:
    @property
    def title(self) -> str:
        """Return the operation's name in a printed plan."""
        return type(self).__name__

    @cached_property
    def reads(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors(written=False) if tensor.buffer is not POSITIONS]

    @cached_property
    def writes(self) -> list[Tensor]:
        return self._tensors(written=True)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """Return each buffer that it writes or reads, once."""
        return tuple({tensor.buffer: None for tensor in self.writes + self.reads})

    @cached_property
    def size_nodes(self) -> tuple[int, ...]:
        """The nodes of the symbolic sizes that it depends on."""
        return tuple(set(nodes_in(self)))

    @cached_property
    def temporaries(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if not buffer.persistent)

    @cached_property
    def persistent_writes(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.writes if tensor.buffer.persistent)

    def _tensors(self, written: bool) -> list[Tensor]:
        found: list[Tensor] = []
        for name in _field_names(cast(Any, type(self)), written):
            value = getattr(self, name)
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, Epilogue):
                found += value.operands
            elif isinstance(value, tuple | Expr):
                items = value if isinstance(value, tuple) else (value,)
                found += tensors([item for item in items if isinstance(item, Expr)])
        return found


@cache
def _field_names(kind: Any, written: bool) -> list[str]:
    """Return the names of an operation's outputs, or of its other fields."""
    return [entry.name for entry in fields(kind) if entry.metadata.get("written", False) == written]


@dataclass(frozen=True, eq=False)
class Map(Op):
    """targets[i] = values[i], all of one shape, with any strides.

    At each position every value is computed before any is stored. A target may also be an operand,
    as the very same view; otherwise it overlaps no operand.
    """

    targets: tuple[Tensor, ...] = field(metadata=WRITTEN)
    values: tuple[Expr, ...]

    @property
    def shape(self) -> Shape:
        return self.targets[0].shape

    @cached_property
    def formula(self) -> Formula:
        return Formula.of(self.values, self.shape)


class Reduction(Enum):
    SUM = "sum"
    MAX = "max"  # ignores NaN; minus infinity if there is nothing else
    ARGMAX = "argmax"  # over one axis: where MAX first occurs, or 0


@dataclass(frozen=True, eq=False)
class Reduce(Op):
    """A REAL `value` reduced over `axes`, which have size 1 in `target`."""

    target: Tensor = field(metadata=WRITTEN)
    reduction: Reduction
    value: Expr
    axes: Shape

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @cached_property
    def formula(self) -> Formula:
        return Formula.of([self.value], self.shape)


@dataclass(frozen=True, eq=False)
class Sums(Op):
    """Sums of one shape over the same axes, in one pass: for a back end that `joins_sums`."""

    parts: tuple[Reduce, ...]

    def _tensors(self, written: bool) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part._tensors(written)]


@dataclass(frozen=True, eq=False)
class Epilogue:
    """An expression of an operation's `result`, stored in its place. `result` has no memory.

    The other operands are REAL, are only loaded, and have a view `as_rows` whose channel stride is
    0 or 1. None overlaps the target.
    """

    result: Tensor
    value: Expr

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in tensors([self.value]) if tensor != self.result]

    @cached_property
    def formula(self) -> Formula:
        return Formula.of([self.value], self.result.shape, self.result)


@dataclass(frozen=True, eq=False)
class Fusable(Op):
    """An operation that can apply an epilogue to `target` before it stores the values."""

    target: Tensor | None = field(metadata=WRITTEN)
    epilogue: Epilogue | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Product(Fusable):
    """A sum of products, in float32. A back end may round the factors to `operand_type` first."""

    operand_type: DType = field(default=DType.REAL, kw_only=True)
    # Whether it runs many times with the same weights, which are a matmul's right side.
    is_repeated: bool = field(default=False, kw_only=True)

    @property
    def activations(self) -> list[Tensor]:
        """Return the factors that are not weights."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Matmul(Product):
    """target (M, N), dense and row-major = left (M, K) times right (K, N), with any strides."""

    target: Tensor = field(metadata=WRITTEN)
    left: Tensor
    right: Tensor

    @property
    def activations(self) -> list[Tensor]:
        return [self.left]


@dataclass(frozen=True, eq=False)
class Convolve(Product):
    target: Tensor = field(metadata=WRITTEN)
    x: Tensor
    weights: Tensor
    geometry: ConvGeometry

    @property
    def activations(self) -> list[Tensor]:
        return [self.x]


@dataclass(frozen=True, eq=False)
class ConvolveGradients(Product):
    """The gradients of the input (`target`) and of the weights; either may be unwanted.

    They are one operation because Winograd's algorithm transforms `dy` once for both. `x` is given
    if and only if `weight_gradient` is. At most the fraction `density` of `dy` is expected to be
    nonzero, which may choose the kernel but not the result.
    """

    target: Tensor | None = field(metadata=WRITTEN)
    weight_gradient: Tensor | None = field(metadata=WRITTEN)
    x: Tensor | None
    weights: Tensor
    dy: Tensor
    geometry: ConvGeometry
    density: float = field(default=1.0, kw_only=True)

    @property
    def activations(self) -> list[Tensor]:
        return [self.dy] if self.x is None else [self.dy, self.x]


class Pooling(Enum):
    MAX = "max"
    AVERAGE = "average"


@dataclass(frozen=True, eq=False)
class Pool(Fusable):
    """Windows have no dilation.

    MAX starts from the lowest finite float32 and takes what is strictly greater, in row-major
    order. `argmax_indices`, if wanted, gets that element's row-major index among the spatial axes
    of the input, or -1. AVERAGE divides by the product of `Window.divisors`.
    """

    target: Tensor = field(metadata=WRITTEN)
    argmax_indices: Tensor | None = field(metadata=WRITTEN)
    method: Pooling
    x: Tensor
    window: Window


@dataclass(frozen=True, eq=False)
class PoolGradient(Fusable):
    """`argmax_indices` is given for MAX only."""

    target: Tensor = field(metadata=WRITTEN)
    method: Pooling
    dy: Tensor
    argmax_indices: Tensor | None
    window: Window


@dataclass(frozen=True, eq=False)
class ScatterAdd(Op):
    """target[r] = the sum, in a fixed order, of those rows[i] with index[i] == r. All are dense.

    `index` is INT, and an entry that names no row of the target is skipped.
    """

    target: Tensor = field(metadata=WRITTEN)
    rows: Tensor
    index: Tensor


@dataclass(frozen=True, eq=False)
class Host(Op):
    """Calls `function` with NumPy copies of `inputs`, and stores what it returns.

    Only one with no targets may have side effects, and it always runs. To give the function a
    size, wrap it in `functools.partial`: a closure would keep the size symbolic.
    """

    targets: tuple[Tensor, ...] = field(metadata=WRITTEN)
    inputs: tuple[Tensor, ...]
    function: Callable[..., Sequence[NDArray[Any]]]


@dataclass(frozen=True, eq=False)
class Mark(Op):
    """Names the operations that follow, so that they can be timed apart."""

    label: str


@dataclass(frozen=True, eq=False)
class Pause(Mark):
    """A plan stops here until it is resumed. Persistent buffers may change in the meantime."""
