"""Joins light kernels, since a small net would spend more time on launches than on arithmetic.

In a bundle, kernels that do not depend on each other share out the blocks. Tiny ones may depend on
each other too: they form a chain, which one block works through with barriers in between.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .kernel import MAX_PARAMETER_BYTES, THREADS, Launch, Region

_TINY, _LONGEST_CHAIN = 8, 64  # blocks
_HEAVY = ("product", "scatter")  # Their registers and shared memory would hold back the others.


@dataclass
class _Bundle:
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
        body += [f"int at = block - {int(bool(chain))};", *wide[:-1]] if wide else []
        headers = dict.fromkeys(header for member in members for header in member.headers)
        blocks = bool(chain) + sum(member.blocks for member in self.wide)
        return Launch(
            "bundle",
            blocks,
            THREADS,
            (*arguments,),
            (*parameters,),
            (*body,),
            (*headers,),
            (*functions,),
        )


def bundled(launches: Sequence[Launch]) -> list[Launch]:
    """Light kernels wait, in as few bundles as their order allows, until a heavy one needs them."""
    result, waiting = list[Launch](), list[_Bundle]()
    for launch in launches:
        needed = next(
            (n + 1 for n in reversed(range(len(waiting))) if waiting[n].precedes(launch)), 0
        )
        if launch.name in _HEAVY:
            result += [*(bundle.launch() for bundle in waiting[:needed]), launch]
            del waiting[:needed]
            continue
        home = next((x for x in waiting[max(needed - 1, 0) :] if x.can_take(launch)), None)
        if home is None:
            waiting.append(home := _Bundle())
        (home.chain if launch.blocks <= _TINY else home.wide).append(launch)
    return [*result, *(bundle.launch() for bundle in waiting)]


def _any_conflict(earlier: Sequence[Launch], launch: Launch) -> bool:
    return any(
        theirs.conflicts(own) for x in earlier for theirs in x.regions for own in launch.regions
    )
