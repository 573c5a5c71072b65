"""An ONNX graph under construction, in plain Python, and the registry of converters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Shape
from ...protos import caffe_pb2 as pb

FLOAT, INT64, BOOL = 1, 7, 9  # ONNX's numbers for types
END = 2**31 - 1  # of any axis, in a slice. OpenCV holds sizes in 32 bits.


class Inconvertible(Exception):
    """Its message says which setting of a layer ONNX cannot express."""


@dataclass(frozen=True)
class Operation:
    kind: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]


@dataclass
class Graph:
    """An ONNX graph. An operand is a value's name, or a constant that becomes int64 or float32."""

    label: str = ""  # the prefix of new values' names
    operations: list[Operation] = field(default_factory=list)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)  # used only by a subgraph
    outputs: list[str] = field(default_factory=list)
    fixes_size: bool = False  # whether a converter has built in the height and the width
    numbers: Iterator[int] = field(default_factory=count)

    def name(self) -> str:
        return f"{self.label}#{next(self.numbers)}"

    def add(self, kind: str, *operands: Any, **attributes: Any) -> str:
        return self.add_many(1, kind, *operands, **attributes)[0]

    def add_many(self, count: int, kind: str, *operands: Any, **attributes: Any) -> list[str]:
        inputs, outputs = list(map(self.value, operands)), [self.name() for _ in range(count)]
        self.operations.append(Operation(kind, inputs, outputs, attributes))
        return outputs

    def value(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array, name = np.asarray(operand), self.name()
        self.constants[name] = array.astype(
            np.float32 if array.dtype.kind == "f" else np.int64, copy=False
        )
        return name

    def body(self, inputs: int) -> "Graph":
        return Graph(self.label, inputs=[self.name() for _ in range(inputs)], numbers=self.numbers)

    def sizes(self, x: str, start: int = 0, stop: int = END) -> str:
        return self.add("Shape", x, start=start, end=stop)

    def join(self, *parts: Any, axis: int = 0) -> str:
        return self.add("Concat", *(x for x in parts if isinstance(x, str) or len(x)), axis=axis)

    def cut(self, x: str, axis: int, start: int, stop: int = END) -> str:
        return self.add("Slice", x, [start], [stop], [axis])

    def reshape(self, x: str, *parts: Any) -> str:
        """Reshape `x` to the concatenation of `parts`. A 0 keeps that axis's size."""
        is_known = not any(isinstance(part, str) for part in parts)
        shape = (
            np.array([n for part in parts for n in part], np.int64)
            if is_known
            else self.join(*parts)
        )
        return self.add("Reshape", x, shape)

    def widened(self, x: Any, before: int, rank: int, after: int) -> str:
        """Add `before` and `after` axes of size 1 around the `rank` axes of `x`."""
        axes = [*range(before), *range(before + rank, before + rank + after)]
        return self.add("Unsqueeze", x, axes) if axes else self.value(x)

    def affine(self, x: str, gain: float, shift: float) -> str:
        x = x if gain == 1 else self.add("Mul", x, float(gain))
        return self.add("Add", x, float(shift)) if shift else x

    def real(self, x: str) -> str:
        return self.add("Cast", x, to=FLOAT)

    def to_int(self, x: str) -> str:
        return self.add("Cast", x, to=INT64)

    def filled(self, shape: Any, value: float) -> str:
        return self.add("Expand", float(value), shape)


@dataclass(frozen=True)
class LayerContext:
    """What a converter knows of its layer. The shapes are those that the net was built with."""

    layer: Any
    bottoms: Sequence[str]
    shapes: Sequence[Shape]
    top_shapes: Sequence[Shape]
    weights: Sequence[NDArray[Any]]

    @property
    def spec(self) -> pb.LayerParameter:
        spec: pb.LayerParameter = self.layer.spec
        return spec

    @property
    def x(self) -> str:
        return self.bottoms[0]

    @property
    def rank(self) -> int:
        return len(self.shapes[0])


Converter = TypeVar("Converter", bound=Callable[[Graph, LayerContext], str | Sequence[str]])
CONVERTERS: dict[str, Callable[[Graph, LayerContext], str | Sequence[str]]] = {}


def converts(*kinds: str) -> Callable[[Converter], Converter]:
    def add(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(kinds, converter))
        return converter

    return add
