"""A small typed builder of LLVM IR. Python's operators and `with` blocks print instructions.

It prints text, because llvmlite's own builder takes longer than LLVM needs to compile the result.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeAlias, TypeVar

Index: TypeAlias = "Int | int"
Lanewise: TypeAlias = "Vector | float"
BFLOAT16 = "i16"


@dataclass(frozen=True)
class Value:
    code: Function
    name: str

    @property
    def type(self) -> str:
        raise NotImplementedError

    @property
    def typed(self) -> str:
        return f"{self.type} {self.name}"

    def __str__(self) -> str:
        return self.name

    def like(self, instruction: str) -> Self:
        """Emit an instruction whose result has this value's type."""
        return replace(self, name=self.code.assign(instruction))


class Bit(Value):
    @property
    def type(self) -> str:
        return "i1"

    def __and__(self, other: Bit) -> Bit:
        return self.like(f"and {self.typed}, {other}")

    def __or__(self, other: Bit) -> Bit:
        return self.like(f"or {self.typed}, {other}")

    def __invert__(self) -> Bit:
        return self.like(f"xor {self.typed}, true")

    def select(self, if_true: V, if_false: V) -> V:
        return if_true.like(f"select {self.typed}, {if_true.typed}, {if_false.typed}")


class Int(Value):
    """A 64-bit size, index or stride. Division and remainder need non-negative operands."""

    @property
    def type(self) -> str:
        return "i64"

    def __add__(self, other: Index) -> Int:
        return self.like(f"add nsw {self.typed}, {other}")

    def __sub__(self, other: Index) -> Int:
        return self.like(f"sub nsw {self.typed}, {other}")

    def __rsub__(self, other: Index) -> Int:
        return self.like(f"sub nsw i64 {other}, {self}")

    def __mul__(self, other: Index) -> Int:
        return self.like(f"mul nsw {self.typed}, {other}")

    def __floordiv__(self, other: Index) -> Int:
        return self.like(f"udiv {self.typed}, {other}")

    def __mod__(self, other: Index) -> Int:
        return self.like(f"urem {self.typed}, {other}")

    def __lt__(self, other: Index) -> Bit:
        return self._compare("slt", other)

    def __gt__(self, other: Index) -> Bit:
        return self._compare("sgt", other)

    def __ge__(self, other: Index) -> Bit:
        return self._compare("sge", other)

    def binary(self, instruction: str, other: Index) -> Int:
        return self.like(f"{instruction} {self.typed}, {other}")

    def equals(self, other: Index) -> Bit:
        return self._compare("eq", other)

    def at_most(self, other: Index) -> Int:
        return self.code.intrinsic("smin.i64", self, self.code.integer(other))

    def at_least(self, other: Index) -> Int:
        return self.code.intrinsic("smax.i64", self, self.code.integer(other))

    def as_pointer(self, element: str = "float") -> Pointer:
        return Pointer(self.code, self.code.assign(f"inttoptr {self.typed} to ptr"), element)

    def splat(self, lanes: int) -> Vector:
        """Broadcast the low 32 bits to each lane."""
        return _splat(self.code, self.code.assign(f"trunc {self.typed} to i32"), "i32", lanes)

    def _compare(self, relation: str, other: Index) -> Bit:
        return Bit(self.code, self.code.assign(f"icmp {relation} {self.typed}, {other}"))


@dataclass(frozen=True)
class Vector(Value):
    """A vector of float, i32, i16, i8 or i1. Only `multiply_add` is contracted to an FMA."""

    element: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>"

    def __add__(self, other: Lanewise) -> Vector:
        return self.binary("fadd" if self.element == "float" else "add", other)

    def __sub__(self, other: Lanewise) -> Vector:
        return self.binary("fsub" if self.element == "float" else "sub", other)

    def __mul__(self, other: Lanewise) -> Vector:
        return self.binary("fmul" if self.element == "float" else "mul", other)

    def __truediv__(self, other: Lanewise) -> Vector:
        return self.binary("fdiv", other)

    def __lt__(self, other: Lanewise) -> Vector:
        return self._compare("olt", "slt", other)

    def __le__(self, other: Lanewise) -> Vector:
        return self._compare("ole", "sle", other)

    def __gt__(self, other: Lanewise) -> Vector:
        return self._compare("ogt", "sgt", other)

    def __ge__(self, other: Lanewise) -> Vector:
        return self._compare("oge", "sge", other)

    def equals(self, other: Lanewise) -> Vector:
        return self._compare("oeq", "eq", other)

    def binary(self, instruction: str, other: Lanewise) -> Vector:
        return self.like(f"{instruction} {self.typed}, {self.match(other)}")

    def match(self, other: Lanewise) -> Vector:
        """Convert `other` to a vector of this type."""
        if isinstance(other, Vector):
            return other
        return self.code.constant(other, self.lanes, self.element)

    def where(self, condition: Vector, otherwise: Lanewise) -> Vector:
        return self.like(f"select {condition.typed}, {self.typed}, {self.match(otherwise).typed}")

    def multiply_add(self, factor: Lanewise, addend: Lanewise) -> Vector:
        """Return self * factor + addend, as one instruction if the processor has one."""
        return self.function("fmuladd", factor, addend)

    def function(self, name: str, *others: Lanewise) -> Vector:
        return self.code.intrinsic(f"{name}.v{self.lanes}f32", self, *map(self.match, others))

    def convert(self, instruction: str, element: str) -> Vector:
        name = self.code.assign(f"{instruction} {self.typed} to <{self.lanes} x {element}>")
        return Vector(self.code, name, element, self.lanes)

    def pick(self, lanes: Sequence[int], other: Vector | None = None) -> Vector:
        """Shuffle: select `lanes` from the concatenation of this vector and `other`."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        sources = f"{self.typed}, {self.type} {other or 'poison'}"
        name = self.code.assign(f"shufflevector {sources}, {mask}")
        return Vector(self.code, name, self.element, len(lanes))

    def sum(self) -> Vector:
        """Return the sum of the lanes, added as a tree, in a vector of one lane."""
        vector = self
        while half := vector.lanes // 2:
            vector = vector.pick(range(half)) + vector.pick(range(half, 2 * half))
        return vector

    def all(self) -> Bit:
        name = f"@llvm.vector.reduce.and.v{self.lanes}i1"
        self.code.module.declare(f"i1 {name}({self.type})")
        return Bit(self.code, self.code.assign(f"call i1 {name}({self.typed})"))

    def as_bits(self) -> Int:
        """Return a vector of i1 as an integer, whose lowest bit is lane 0."""
        bits = self.code.assign(f"bitcast {self.typed} to i{self.lanes}")
        return Int(self.code, self.code.assign(f"zext i{self.lanes} {bits} to i64"))

    def lane(self, lane: int) -> str:
        return self.code.assign(f"extractelement {self.typed}, i64 {lane}")

    def index(self, lane: int) -> Int:
        return Int(self.code, self.code.assign(f"sext i32 {self.lane(lane)} to i64"))

    def _compare(self, real: str, integer: str, other: Lanewise) -> Vector:
        instruction = f"fcmp {real}" if self.element == "float" else f"icmp {integer}"
        return replace(self.binary(instruction, other), element="i1")


@dataclass(frozen=True)
class Pointer(Value):
    """A typed address. Offsets count elements, not bytes.

    Elements of i16 are bfloat16: they are loaded as floats, and floats are rounded when stored.
    """

    element: str = "float"

    @property
    def type(self) -> str:
        return "ptr"

    @property
    def item_size(self) -> int:
        return 4 if self.element == "float" else int(self.element[1:]) // 8

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return self.like(f"getelementptr {self.element}, {self.typed}, i64 {offset}")

    def __getitem__(self, offset: Index) -> Int:
        """Load an entry of a table of i64."""
        return Int(self.code, self.code.assign(f"load i64, {(self + offset).typed}"))

    def __setitem__(self, offset: Index, value: Value | int) -> None:
        typed = value.typed if isinstance(value, Value) else f"i64 {value}"
        self.code.emit(f"store {typed}, {(self + offset).typed}")

    def opaque(self) -> Pointer:
        """Return the same address behind an optimisation barrier, which costs nothing to run."""
        return self.like(f'call ptr asm "", "=r,0"({self.typed}) nounwind memory(none)')

    def load(self, lanes: int, count: Int | None = None) -> Vector:
        """Load a vector. Lanes past `count` are not read, and are zeros."""
        return _as_number(self._load_bits(lanes, count))

    def load_bfloat16(self, lanes: int, count: Int | None = None) -> Vector:
        """Like `load`, but return the bits of bfloat16."""
        bits = self._load_bits(lanes, count)
        return bits if self.element == BFLOAT16 else _rounded(bits)

    def store(self, vector: Vector) -> None:
        self.code.emit(f"store {self._as_stored(vector).typed}, {self.typed}, align 1")

    def prefetch(self) -> None:
        """Prefetch into the L2 cache. The address need not be valid."""
        self.code.module.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.code.emit(f"call void @llvm.prefetch.p0({self.typed}, i32 0, i32 2, i32 1)")

    def broadcast(self, lanes: int) -> Vector:
        return _as_number(_splat(self.code, self._scalar(), self.element, lanes))

    def gather(self, offsets: Sequence[Index]) -> Vector:
        vector = Vector(self.code, "poison", self.element, len(offsets))
        for lane, offset in enumerate(offsets):
            scalar = f"{self.element} {(self + offset)._scalar()}"
            vector = vector.like(f"insertelement {vector.typed}, {scalar}, i64 {lane}")
        return _as_number(vector)

    def scatter(self, offsets: Sequence[Index], vector: Vector) -> None:
        vector = self._as_stored(vector)
        for lane, offset in enumerate(offsets):
            self.code.emit(f"store {self.element} {vector.lane(lane)}, {(self + offset).typed}")

    def _load_bits(self, lanes: int, count: Int | None = None) -> Vector:
        zeros = self.code.constant(0, lanes, self.element)
        if count is None:
            return zeros.like(f"load {zeros.type}, {self.typed}, align 1")
        mask = self.code.iota(lanes) < count.splat(lanes)
        name = f"@llvm.masked.load.v{lanes}{'f32' if self.element == 'float' else self.element}.p0"
        self.code.module.declare(f"{zeros.type} {name}(ptr, i32, {mask.type}, {zeros.type})")
        return zeros.like(
            f"call {zeros.type} {name}({self.typed}, i32 1, {mask.typed}, {zeros.typed})"
        )

    def _as_stored(self, vector: Vector) -> Vector:
        return _rounded(vector) if self.element == BFLOAT16 else vector

    def _scalar(self) -> str:
        return self.code.assign(f"load {self.element}, {self.typed}")


V = TypeVar("V", bound=Value)


class Variable(Generic[V]):
    """A value that loops and branches can change. LLVM keeps it in a register."""

    def __init__(self, initial: V) -> None:
        self._initial = initial
        self._slot = initial.code.stack(initial.type)
        self.value = initial

    @property
    def value(self) -> V:
        return self._initial.like(f"load {self._initial.type}, {self._slot.typed}")

    @value.setter
    def value(self, new: V) -> None:
        new.code.emit(f"store {new.typed}, {self._slot.typed}")


class Function:
    """A generated function. All have the signature void name(ptr block, i64 task, ptr scratch)."""

    def __init__(self, module: Module, name: str) -> None:
        self.module = module
        self.name = name
        self.block = Pointer(self, "%block", "i64")
        self.task = Int(self, "%task")
        self.scratch = Pointer(self, "%scratch")
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, instruction: str) -> str:
        name = f"%{self._fresh('v')}"
        self.emit(f"{name} = {instruction}")
        return name

    def integer(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, str(value))

    def constant(self, value: float, lanes: int, element: str = "float") -> Vector:
        return Vector(self, f"splat ({element} {_literal(value, element)})", element, lanes)

    def iota(self, lanes: int) -> Vector:
        return Vector(self, f"<{', '.join(f'i32 {i}' for i in range(lanes))}>", "i32", lanes)

    def stack(self, element: str, count: int = 1) -> Pointer:
        with self.at_entry():
            return Pointer(self, self.assign(f"alloca {element}, i32 {count}, align 64"), element)

    def intrinsic(self, name: str, first: V, *others: Value) -> V:
        arguments: tuple[Value, ...] = (first, *others)
        self.module.declare(f"{first.type} @llvm.{name}({', '.join(a.type for a in arguments)})")
        return first.like(
            f"call {first.type} @llvm.{name}({', '.join(a.typed for a in arguments)})"
        )

    def call(
        self, callee: Function | Pointer, block: Pointer, task: Index, scratch: Pointer
    ) -> None:
        name = f"@{callee.name}" if isinstance(callee, Function) else callee.name
        self.emit(f"call void {name}({block.typed}, i64 {task}, {scratch.typed})")

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit the block's code at the function's entry, so that its values are valid anywhere."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
        label = self._fresh("loop")
        with self.when(self.integer(start) < stop):
            self.emit(f"br label %{label}.start\n{label}.start:\nbr label %{label}\n{label}:")
            index = self.assign(
                f"phi i64 [{start}, %{label}.start], [%{label}.index, %{label}.next]"
            )
            yield Int(self, index)
            self.emit(f"br label %{label}.next\n{label}.next:")
            self.emit(f"%{label}.index = add nsw i64 {index}, {step}")
            more = Int(self, f"%{label}.index") < stop
            self.emit(f"br {more.typed}, label %{label}, label %{label}.end\n{label}.end:")

    @contextmanager
    def repeat(self) -> Iterator[Variable[Bit]]:
        """Emit a do-while loop, which repeats while the yielded variable is true."""
        again, label = Variable(Bit(self, "true")), self._fresh("repeat")
        self.emit(f"br label %{label}\n{label}:")
        yield again
        self.emit(f"br {again.value.typed}, label %{label}, label %{label}.end\n{label}.end:")

    @contextmanager
    def set_bits(self, word: Int) -> Iterator[Int]:
        """Loop over the numbers of the bits of `word` that are set, from the lowest."""
        rest = Variable(word)
        with self.when(~word.equals(0)), self.repeat() as again:
            bits = rest.value
            yield self.intrinsic("cttz.i64", bits, Bit(self, "true"))
            rest.value = bits.binary("and", bits.binary("sub", 1))
            again.value = ~rest.value.equals(0)

    @contextmanager
    def when(self, condition: Bit) -> Iterator[None]:
        label = self._fresh("then")
        self.emit(f"br {condition.typed}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.emit(f"br label %{label}.end\n{label}.end:")

    def text(self) -> str:
        head = f"define void @{self.name}(ptr %block, i64 %task, ptr %scratch) #0 {{"
        return "\n".join([head, *self._entry, *self._lines, "ret void", "}"])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"


class Module:
    def __init__(self, name: str, has_bfloat16: bool = False) -> None:
        self.has_bfloat16 = has_bfloat16  # whether it may use AVX-512's instructions for that type
        self.main = Function(self, name)
        self._functions = [self.main]
        self._declarations: set[str] = set()

    def add_function(self) -> Function:
        self._functions.append(Function(self, f"{self.main.name}.{len(self._functions)}"))
        return self._functions[-1]

    def declare(self, signature: str) -> None:
        self._declarations.add(f"declare {signature}")

    def text(self) -> str:
        # Without the width, LLVM splits 512-bit vectors on Intel. Without no-builtins, it turns
        # short loops into calls of memset.
        attributes = 'noinline nounwind "no-builtins" "min-legal-vector-width"="512"'
        parts = [*(function.text() for function in self._functions), *sorted(self._declarations)]
        return "\n".join([*parts, f"attributes #0 = {{ {attributes} }}"])


def _as_number(loaded: Vector) -> Vector:
    if loaded.element != BFLOAT16:
        return loaded
    return loaded.convert("zext", "i32").binary("shl", 16).convert("bitcast", "float")


def _rounded(x: Vector) -> Vector:
    """Return the i16 bits of the nearest bfloat16. Ties go to even, and subnormals to zero."""
    if x.code.module.has_bfloat16:
        whole = x.pick([lane % x.lanes for lane in range(16)])
        name = "@llvm.x86.avx512bf16.cvtneps2bf16.512"
        x.code.module.declare(f"<16 x bfloat> {name}({whole.type})")
        result = x.code.assign(f"call <16 x bfloat> {name}({whole.typed})")
        halves = replace(whole, name=result, element="bfloat")
        return halves.convert("bitcast", "i16").pick(range(x.lanes))
    bits = x.convert("bitcast", "i32")
    nearest = bits + 0x7FFF + bits.binary("lshr", 16).binary("and", 1)
    nearest = bits.binary("and", -(1 << 31)).where(x.function("fabs") < 2.0**-126, nearest)
    quiet_nan = bits.binary("or", 1 << 22)
    return nearest.where(x.equals(x), quiet_nan).binary("lshr", 16).convert("trunc", "i16")


def _splat(code: Function, scalar: str, element: str, lanes: int) -> Vector:
    single = code.assign(f"insertelement <1 x {element}> poison, {element} {scalar}, i64 0")
    return Vector(code, single, element, 1).pick([0] * lanes)


def _literal(value: float, element: str) -> str:
    if element != "float":
        return str(int(value))
    # LLVM spells a float as the bits of the double that equals it.
    (rounded,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", rounded).hex()
