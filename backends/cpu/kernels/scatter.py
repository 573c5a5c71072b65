"""The scatter_add primitive. Tasks own columns, so each sum keeps its order."""

from dataclasses import dataclass

from ...ir.expr import Constant
from ...ir.geometry import divide_up
from ...ir.ops import ScatterAdd
from ..codegen.kernel import Argument, Arguments, Kernel, Launch
from ..codegen.llvm_ir import Function
from ..machine import Machine
from .maps import assign

_COLUMNS = 128


@dataclass(frozen=True)
class ScatterKernel(Kernel):
    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        width, first = arguments["width"], code.task * _COLUMNS
        stop = (first + _COLUMNS).at_most(width)
        whole = stop // machine.lanes * machine.lanes
        with code.loop(0, arguments["count"]) as row:
            index = (arguments.pointer("index", "i32") + row).load(1).index(0)
            source = arguments.pointer("rows") + row * width
            target = arguments.pointer("target") + index * width
            with code.when((index >= 0) & (index < arguments["height"])):
                for start, end, lanes in ((first, whole, machine.lanes), (whole, stop, 1)):
                    with code.loop(start, end, lanes) as column:
                        address = target + column
                        address.store(address.load(lanes) + (source + column).load(lanes))


def lower_scatter_add(op: ScatterAdd) -> list[Launch]:
    height, width = op.target.shape
    arguments: dict[str, Argument] = {
        "target": op.target,
        "rows": op.rows,
        "index": op.index,
        "count": op.index.size,
        "height": height,
        "width": width,
    }
    adding = Launch(ScatterKernel(), arguments, divide_up(width, _COLUMNS), ["target"])
    return [assign(op.target, Constant(0.0)), adding]
