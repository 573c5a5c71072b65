"""Prints a formula as CUDA C++."""

from collections.abc import Callable

from ...ir.expr import Kind
from ...ir.formula import Formula, Instruction
from ...ir.ops import Epilogue
from ...ir.tensor import POSITIONS, Tensor
from .kernel import Kernel, Pointer

_TYPES = {Kind.REAL: "float", Kind.INT: "int", Kind.BOOL: "bool"}

_FUNCTIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "powf({0}, {1})",
    "abs": "fabsf({0})",
    "sqrt": "sqrtf({0})",
    "exp": "expf({0})",
    "log": "logf({0})",
    "tanh": "tanhf({0})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "to_real": "float({0})",
    "truncate": "int({0})",
    "shift_left": "int(unsigned({0}) << {literal})",
    "shift_right": "int(unsigned({0}) >> {literal})",
    "constant": "constant{literal}",
    "result": "result",
}

# Only unsigned arithmetic is sure to wrap around.
_WRAPPING = {
    "add": "int(unsigned({0}) + unsigned({1}))",
    "subtract": "int(unsigned({0}) - unsigned({1}))",
    "multiply": "int(unsigned({0}) * unsigned({1}))",
}


def print_formula(
    kernel: Kernel, formula: Formula, locate: Callable[[str, Tensor], str]
) -> tuple[list[str], list[str]]:
    """Declare the operands of `formula`, and return its statements and output names.

    `locate(name, operand)` gives the code for the offset of the operand's current element.
    """
    gathered = {
        instruction.literal
        for instruction in formula.instructions
        if instruction.function == "gather"
    }
    offsets = []
    for number, operand in enumerate(formula.operands):
        name = f"operand{number}"
        if operand.buffer is POSITIONS:
            kernel.declare(name, operand.offset)
        else:
            kernel.declare(name, Pointer(operand, whole_buffer=number in gathered))
        offsets.append(locate(name, operand))

    statements = []
    for number, instruction in enumerate(formula.instructions):
        if instruction.function == "constant":
            value = formula.constants[instruction.literal]
            value = _wrapped(int(value)) if instruction.kind is Kind.INT else float(value)
            kernel.declare(f"constant{instruction.literal}", value)
        statements.append(
            f"const {_TYPES[instruction.kind]} value{number} = {_code(instruction, offsets)};"
        )
    return statements, [f"value{number}" for number in formula.outputs]


def define_epilogue(kernel: Kernel, epilogue: Epilogue | None) -> None:
    """Define `epilogue(result, pixel, channel)`, which returns the value to store."""

    def locate(name: str, operand: Tensor) -> str:
        rows = operand.as_rows()
        assert rows is not None
        pixel_stride = kernel.declare(f"{name}_pixel_stride", rows.strides[0])
        channel_stride = kernel.declare(f"{name}_channel_stride", rows.strides[1])
        return f"pixel * {pixel_stride} + channel * {channel_stride}"

    statements: list[str] = []
    output = "result"
    if epilogue is not None:
        statements, (output,) = print_formula(kernel, epilogue.formula, locate)
    parameters = "float result, int pixel, int channel"
    kernel.define("epilogue", parameters, [*statements, f"return {output};"])


def _code(instruction: Instruction, offsets: list[str]) -> str:
    arguments = [f"value{number}" for number in instruction.arguments]
    match instruction.function:
        case "load":
            return f"operand{instruction.literal}[{offsets[instruction.literal]}]"
        case "gather":
            return f"operand{instruction.literal}[{offsets[instruction.literal]} + {arguments[0]}]"
        case "position":
            return f"operand{instruction.literal} + {offsets[instruction.literal]}"
    wraps = instruction.kind is Kind.INT and instruction.function in _WRAPPING
    pattern = (_WRAPPING if wraps else _FUNCTIONS)[instruction.function]
    return pattern.format(*arguments, literal=instruction.literal)


def _wrapped(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
