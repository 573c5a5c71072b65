"""Where the rows of a product go, and the epilogue on their way. See output.cuh."""

from dataclasses import dataclass, field

from ...ir.ops import WRITTEN, Fusable
from ...ir.tensor import Tensor
from ..codegen.formulas import define_epilogue
from ..codegen.index_space import IndexSpace
from ..codegen.kernel import ELEMENT_TYPES, Kernel, Pointer, Struct


@dataclass(frozen=True, eq=False)
class RowProduct(Fusable):
    """`target` is (groups, lines, columns), and runs along the columns.

    `lines` holds the line that each row of the product goes to.
    """

    target: Tensor = field(metadata=WRITTEN)
    lines: Tensor

    def declare_output(self, kernel: Kernel, lanes: int) -> None:
        """Declare `output` and `epilogue`, which take `lanes` columns at a time."""
        rows = IndexSpace.over(range(self.lines.rank), [self.lines])
        output = Struct(
            f"Output<{ELEMENT_TYPES[self.target.buffer.dtype]}, {rows.capacity}>",
            data=Pointer(self.target, writable=True, lanes=lanes),
            group_stride=self.target.strides[0],
            line_stride=self.target.strides[1],
            columns=self.target.shape[2],
            rows=rows.struct(),
            first_line=self.lines.offset,
            line_steps=Struct(f"Strides<{rows.capacity}>", steps=rows.steps(self.lines)),
        )
        kernel.declare("output", output)
        define_epilogue(kernel, self.epilogue, lanes)
