"""Finds, as a program is recorded, the tensors that must be mostly zeros.

A maximum passes its gradient to one of its operands, so the gradients below max-pooling and Maxout
are sparse whatever the data. A back end uses this only to choose a kernel, and each of its kernels
is right at any density.
"""

from .formula import Formula
from .ops import Map
from .sizes import derived
from .tensor import Buffer, Tensor


class Densities:
    """For some buffers, the largest fraction of their elements that is not zero."""

    def __init__(self) -> None:
        self._known: dict[Buffer, float] = {}

    def __getitem__(self, tensor: Tensor) -> float:
        return self._known.get(tensor.buffer, 1.0)

    def spread(self, source: Tensor, target: Tensor) -> None:
        """Note that each element of `source` goes to one of `target`, whose others are zeros."""
        if target.size:
            self._known[target.buffer] = derived(min, 1.0, self[source] * source.size / target.size)

    def follow(self, op: Map) -> None:
        """Note the zeros that a map keeps, as the gradient of an activation function does."""
        sources = None
        if self._known and any(x.buffer in self._known for x in op.reads):
            sources = self._sources(op.formula)
        total = sum(self._known[buffer] for buffer in sources or ())
        for target in op.targets:
            self._known.pop(target.buffer, None)
        if sources and len(op.targets) == 1 and op.targets[0].size == op.targets[0].buffer.size:
            self._known[op.targets[0].buffer] = total

    def _sources(self, formula: Formula) -> list[Buffer] | None:
        """Return sparse buffers such that the result is zero wherever all of them are."""
        found: list[list[Buffer] | None] = []
        for step in formula.instructions:
            parts, sources = [found[number] for number in step.arguments], None
            if step.function == "load":
                buffer = formula.operands[step.literal].buffer
                sources = [buffer] if buffer in self._known else None
            elif step.function == "constant":
                value = formula.constants[step.literal]
                sources = [] if isinstance(value, int | float) and value == 0 else None
            elif step.function == "multiply":
                sources = parts[0] if parts[0] is not None else parts[1]
            elif step.function == "divide":
                sources = parts[0]
            elif step.function in ("add", "subtract", "where"):
                first, second = parts[-2:]
                if first is not None and second is not None:
                    sources = list(dict.fromkeys(first + second))
            found.append(sources)
        return found[formula.outputs[0]]
