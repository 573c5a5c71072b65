"""Prints a formula as CUDA C++."""

from collections.abc import Callable, Iterable, Iterator

from ...ir.expr import Kind
from ...ir.formula import Formula
from ...ir.ops import Epilogue
from ...ir.tensor import Tensor
from .alignment import LANES, is_aligned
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
}

# Only unsigned arithmetic is sure to wrap around.
_WRAPPING = {
    "add": "int(unsigned({0}) + unsigned({1}))",
    "subtract": "int(unsigned({0}) - unsigned({1}))",
    "multiply": "int(unsigned({0}) * unsigned({1}))",
}


Access = Callable[[str, int, str], str]
"""Gives the code of a load, position, gather or result, from that word, the operand's number and
the code of a gather's distance."""


def operands_of(formula: Formula, function: str) -> list[int]:
    """Return the numbers of the operands that the instructions called `function` take."""
    return sorted({each.literal for each in formula.instructions if each.function == function})


def print_formula(
    kernel: Kernel, formula: Formula, access: Access, prefix: str = ""
) -> tuple[list[str], list[str]]:
    """Declare the constants of `formula`, and return its statements and the names of its outputs.

    Args:
        prefix: Keeps the constants of one kernel's several formulas apart.
    """
    statements = []
    for number, (function, kind, arguments, literal) in enumerate(formula.instructions):
        values = [f"value{argument}" for argument in arguments]
        if function == "constant":
            value = formula.constants[literal]
            value = _wrapped(int(value)) if kind is Kind.INT else float(value)
            code = kernel.declare(f"{prefix}constant{literal}", value)
        elif function in _FUNCTIONS:
            wraps = kind is Kind.INT and function in _WRAPPING
            code = (_WRAPPING if wraps else _FUNCTIONS)[function].format(*values, literal=literal)
        else:
            code = access(function, literal, "".join(values))
        statements.append(f"const {_TYPES[kind]} value{number} = {code};")
    return statements, [f"value{number}" for number in formula.outputs]


def for_each_lane(lanes: int, statements: Iterable[str]) -> list[str]:
    loop = f"for (int lane = 0; lane < {lanes}; ++lane) {{"
    return ["#pragma unroll", loop, *indented(statements), "}"]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def epilogue_lanes(channels: int, epilogue: Epilogue | None, *others: Tensor) -> int:
    """Return how many channels a thread can take at once, given the other tensors that it moves."""
    varying = [rows for rows in _operand_rows(epilogue) if rows.strides[1]]
    is_wide = (
        channels % LANES == 0
        and all(is_aligned(view, LANES) for view in others)
        and all(is_aligned(x, LANES, x.strides[:1] if x.shape[0] > 1 else ()) for x in varying)
    )
    return LANES if is_wide else 1


def define_epilogue(kernel: Kernel, epilogue: Epilogue | None, lanes: int) -> None:
    """Define `epilogue(results, pixel, channel)`, which returns the vector to store."""
    lines, lane_of = list[str](), list[str]()
    for number, rows in enumerate(_operand_rows(epilogue)):
        assert epilogue is not None
        name, width = f"operand{number}", lanes if rows.strides[1] else 1
        kernel.declare(name, Pointer(epilogue.formula.operands[number], lanes=width))
        pixel_stride = kernel.declare(f"{name}_pixel_stride", rows.strides[0])
        channel_stride = kernel.declare(f"{name}_channel_stride", rows.strides[1])
        offset = f"pixel * {pixel_stride} + channel * {channel_stride}"
        lines.append(f"const auto loaded{number} = load<{width}>({name} + ({offset}));")
        lane_of.append(f"loaded{number}.at[{'lane' if width > 1 else 0}]")

    def access(function: str, number: int, distance: str) -> str:
        return "results.at[lane]" if function == "result" else lane_of[number]

    if epilogue is not None:
        statements, (output,) = print_formula(kernel, epilogue.formula, access)
        lines += for_each_lane(lanes, [*statements, f"results.at[lane] = {output};"])
    parameters = f"Vector<float, {lanes}> results, int pixel, int channel"
    kernel.define("epilogue", parameters, [*lines, "return results;"])


def _operand_rows(epilogue: Epilogue | None) -> Iterator[Tensor]:
    for operand in epilogue.formula.operands if epilogue else ():
        rows = operand.as_rows()
        assert rows is not None
        yield rows


def _wrapped(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
