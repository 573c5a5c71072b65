"""The map kernel: one thread per element, in the first target's order so that stores coalesce."""

from ...ir.ops import Map
from ...ir.tensor import Tensor
from ..codegen.formulas import print_formula
from ..codegen.index_space import IndexSpace
from ..codegen.kernel import Kernel, Launch, Pointer


def launch(op: Map) -> Launch:
    kernel = Kernel("map_elements")
    space = IndexSpace.over(op.targets[0].order, [*op.targets, *op.formula.operands])
    kernel.declare("space", space.struct())

    def locate(name: str, view: Tensor) -> str:
        return f"{kernel.declare(f'{name}_strides', space.strides(view))}.offset(coordinates)"

    statements, outputs = print_formula(kernel, op.formula, locate)
    for number, (target, output) in enumerate(zip(op.targets, outputs, strict=True)):
        name = kernel.declare(f"target{number}", Pointer(target, writable=True))
        statements.append(f"{name}[{locate(name, target)}] = {output};")
    kernel.define("compute", f"{space.coordinates_type} coordinates", statements)
    kernel.write(
        "if (thread_number(block) < space.count) {",
        "  compute(space.coordinates(thread_number(block)));",
        "}",
    )
    return kernel.launch_for_each(space.count)
