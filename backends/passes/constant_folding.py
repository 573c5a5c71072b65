"""Finds the operations that depend on constants alone, such as packing a trained net's weights."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..ir.ops import Mark, Op
from ..ir.tensor import Buffer


@dataclass(frozen=True)
class ConstantGroup:
    """Constant operations that depend on each other, and the buffers that they give to the rest."""

    ops: tuple[Op, ...]
    results: tuple[Buffer, ...]


def hoist(
    ops: Sequence[Op], kept: Collection[Buffer], constants: Collection[Buffer]
) -> tuple[list[ConstantGroup], list[Op]]:
    """Split `ops` into groups that need run only when their constants change, and the rest."""
    users = defaultdict[Buffer, list[Op]](list)
    for op in ops:
        for buffer in op.buffers:
            users[buffer].append(op)
    changing = {buffer for buffer in users if buffer.persistent and buffer not in constants}
    pending, repeated = list(changing), set[Op](op for op in ops if isinstance(op, Mark))
    while pending:
        for op in users[pending.pop()]:
            if op not in repeated:
                repeated.add(op)
                for tensor in op.writes:
                    if tensor.buffer not in changing:
                        changing.add(tensor.buffer)
                        pending.append(tensor.buffer)

    leaders: dict[Op, Op] = {}
    members = defaultdict[Op, list[Op]](list)
    for op in ops:
        if op in repeated:
            continue
        reached = [] if op in leaders else [op]
        while reached:
            member = reached.pop()
            if member not in leaders and member not in repeated:
                leaders[member] = op
                reached += [user for buffer in member.temporaries for user in users[buffer]]
        members[leaders[op]].append(op)

    groups = []
    for group in members.values():
        written = dict.fromkeys(tensor.buffer for op in group for tensor in op.writes)
        results = [x for x in written if x in kept or not repeated.isdisjoint(users[x])]
        groups.append(ConstantGroup(tuple(group), tuple(results)))
    return groups, [op for op in ops if op in repeated]
