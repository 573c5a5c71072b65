"""Evaluates a formula with NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import strided
from ..ir.expr import Kind
from ..ir.formula import Formula, Instruction
from ..ir.tensor import DType, Tensor

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": np.power,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.logical_not,
    "where": np.where,
    "to_real": np.asarray,
    "truncate": np.trunc,
}


def view(tensor: Tensor) -> NDArray[Any]:
    return strided(tensor.buffer.memory, tensor)


def rounded(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Round to bfloat16's 8 significant bits, with ties to even, if that is `dtype`."""
    if dtype is not DType.BFLOAT16:
        return values
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fraction * 256), exponent - 8))


def evaluate(formula: Formula, real: type[np.floating[Any]]) -> list[NDArray[Any]]:
    """Return a new array for each output, which broadcasts to the formula's shape."""
    dtypes = {Kind.REAL: real, Kind.INT: np.int32, Kind.BOOL: np.bool_}
    values: list[NDArray[Any]] = []
    for instruction in formula.instructions:
        value = _instruction(
            instruction, [values[number] for number in instruction.arguments], formula
        )
        values.append(np.asarray(value).astype(dtypes[instruction.kind]))
    return [values[number] for number in formula.outputs]


def _instruction(instruction: Instruction, arguments: list[NDArray[Any]], formula: Formula) -> Any:
    match instruction.function:
        case "constant":
            return formula.constants[instruction.literal]
        case "load":
            return view(formula.operands[instruction.literal])
        case "position":
            return _offsets(formula.operands[instruction.literal])
        case "gather":
            start = formula.operands[instruction.literal]
            return start.buffer.memory[_offsets(start) + arguments[0]]
        case "shift_left":
            return arguments[0].astype(np.uint32) << np.uint32(instruction.literal)
        case "shift_right":
            return arguments[0].astype(np.uint32) >> np.uint32(instruction.literal)
        case function:
            return _FUNCTIONS[function](*arguments)


def _offsets(tensor: Tensor) -> Any:
    indices = np.indices(tensor.shape, sparse=True)
    return tensor.offset + sum(
        i * stride for i, stride in zip(indices, tensor.strides, strict=True)
    )
