"""Merges light kernels, since a small net spends more time on launches than on arithmetic.

In a fused group, independent kernels each get a range of the blocks. Tiny kernels may also depend
on each other: they form a chain, which one block runs with barriers in between.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .kernel import MAX_PARAMETER_BYTES, THREADS, Launch, Region

_TINY, _LONGEST_CHAIN = 8, 64  # blocks
# These use so many registers and so much shared memory that they would slow the others.
_HEAVY = ("gemm", "scatter")


@dataclass
class _FusedGroup:
    wide: list[Launch] = field(default_factory=list)
    chain: list[Launch] = field(default_factory=list)

    def precedes(self, launch: Launch) -> bool:
        return _any_conflict([*self.wide, *self.chain], launch)

    def can_take(self, launch: Launch) -> bool:
        size = sum(x.parameter_bytes + 4 for x in (*self.wide, *self.chain, launch))
        if size > MAX_PARAMETER_BYTES or _any_conflict(self.wide, launch):
            return False
        if launch.blocks > _TINY:
            return not _any_conflict(self.chain, launch)
        return sum(x.blocks for x in (*self.chain, launch)) <= _LONGEST_CHAIN

    def launch(self) -> Launch:
        members = [*self.chain, *self.wide]
        if len(members) == 1:
            return members[0]
        parameters, arguments, functions = list[str](), list[Region | np.generic](), list[str]()
        chain, wide = list[str](), list[str]()
        for number, member in enumerate(members):
            name, count = f"part{number}", f"blocks{number}"
            own = [f" {name}_".join(each.rsplit(" ", 1)) for each in member.parameters]
            parameters += [f"int {count}", *own]
            arguments += [np.int32(member.blocks), *member.arguments]
            declared = ", ".join(["const int block", *member.parameters])
            functions += [f"INLINE void {name}({declared}) {{", *member.body, "}"]
            call = f"{name}({', '.join(['at', *(each.rsplit(' ', 1)[1] for each in own)])});"
            if number < len(self.chain):
                chain += ["#pragma unroll 1", f"for (int at = 0; at < {count}; ++at) {{"]
                chain += [f"  {call}", "  __syncthreads();", "}"]
            else:
                wide += [f"if (at < {count}) {{", f"  {call}", "  return;", "}", f"at -= {count};"]
        body = ["if (block == 0) {", *chain, "return;", "}"] if chain else []
        body += [f"int at = block - {1 if chain else 0};", *wide[:-1]] if wide else []
        headers = dict.fromkeys(header for member in members for header in member.headers)
        blocks = (1 if chain else 0) + sum(member.blocks for member in self.wide)
        return Launch(
            "fused_group",
            blocks,
            THREADS,
            (*arguments,),
            (*parameters,),
            (*body,),
            (*headers,),
            (*functions,),
        )


def fuse_horizontally(launches: Sequence[Launch]) -> list[Launch]:
    """Merge light kernels into as few launches as their dependencies allow."""
    result, waiting = list[Launch](), list[_FusedGroup]()
    for launch in launches:
        needed = next(
            (n + 1 for n in reversed(range(len(waiting))) if waiting[n].precedes(launch)), 0
        )
        if launch.name in _HEAVY:
            result += [*(group.launch() for group in waiting[:needed]), launch]
            del waiting[:needed]
            continue
        home = next((x for x in waiting[max(needed - 1, 0) :] if x.can_take(launch)), None)
        if home is None:
            waiting.append(home := _FusedGroup())
        (home.chain if launch.blocks <= _TINY else home.wide).append(launch)
    return [*result, *(group.launch() for group in waiting)]


def _any_conflict(earlier: Sequence[Launch], launch: Launch) -> bool:
    return any(
        theirs.conflicts(own) for x in earlier for theirs in x.regions for own in launch.regions
    )
