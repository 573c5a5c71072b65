"""Finds the operations that depend on constants alone, such as packing a trained net's weights."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ..ir.ops import Mark, Op
from ..ir.tensor import Buffer


def hoist(ops: Sequence[Op], kept: Collection[Buffer]) -> tuple[list[Op], list[Op], set[Buffer]]:
    """Those that need run only once, the others, and the buffers that pass from these to those."""
    users = defaultdict[Buffer, list[Op]](list)
    for op in ops:
        for tensor in op.reads + op.writes:
            users[tensor.buffer].append(op)
    changing = {buffer for buffer in users if buffer.persistent and not buffer.is_constant}
    pending, repeated = list(changing), set[Op](op for op in ops if isinstance(op, Mark))
    while pending:
        for op in users[pending.pop()]:
            if op not in repeated:
                repeated.add(op)
                pending += {tensor.buffer for tensor in op.writes} - changing
                changing.update(tensor.buffer for tensor in op.writes)
    once = [op for op in ops if op not in repeated]
    needed = {tensor.buffer for op in repeated for tensor in op.reads}.union(kept)
    results = {tensor.buffer for op in once for tensor in op.writes} & needed
    return once, [op for op in ops if op in repeated], results
