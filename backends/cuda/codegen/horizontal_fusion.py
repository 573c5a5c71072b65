"""Merges light kernels, since a small net spends more time on launches than on arithmetic.

In a fused group, independent kernels each get a range of the blocks. Kernels of a block or two may
also depend on each other: they form a chain, which one block runs with barriers in between.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .formulas import indented
from .kernel import MAX_PARAMETER_BYTES, THREADS, Launch, Region

# A GEMM has so many registers and so much shared memory that it would slow the others. A launch of
# many blocks gains nothing, and alone it shares its kernel with others of its kind.
_HEAVY, _MOST_BLOCKS = "gemm", 2048
# A chain starts with a single block. More turns for a kernel would take longer than its own launch.
_MOST_CHAINED_BLOCKS = 2

_Chain = list[Launch]


@dataclass
class _FusedGroup:
    chains: list[_Chain] = field(default_factory=list)  # which are independent of each other

    @property
    def members(self) -> list[Launch]:
        return [launch for chain in self.chains for launch in chain]

    def take(self, launch: Launch) -> bool:
        """Add `launch`, behind all the chains that it depends on, if that is possible."""
        if sum(x.parameter_bytes + 4 for x in (*self.members, launch)) > MAX_PARAMETER_BYTES:
            return False
        needed = [chain for chain in self.chains if _any_conflict(chain, launch)]
        joined = [*(member for chain in needed for member in chain), launch]
        is_wide = launch.blocks > _MOST_CHAINED_BLOCKS or any(x[0].blocks > 1 for x in needed)
        if needed and is_wide:
            return False
        self.chains = [*(chain for chain in self.chains if chain not in needed), joined]
        return True

    def launch(self) -> Launch:
        if len(members := self.members) == 1:
            return members[0]
        parameters, arguments, body = list[str](), list[Region | np.generic](), ["int at = block;"]
        names: dict[tuple[tuple[str, ...], ...], str] = {}  # Equal kernels share a function.
        # A chain takes longest, so it starts first.
        for number, chain in enumerate(sorted(self.chains, key=len, reverse=True)):
            calls = list[str]()
            for turn, member in enumerate(chain):
                prefix = f"part{number}_{turn}_"
                own = [f" {prefix}".join(each.rsplit(" ", 1)) for each in member.parameters]
                parameters += [f"int {prefix}blocks", *own]
                arguments += [np.int32(member.blocks), *member.arguments]
                name = names.setdefault((member.parameters, member.body), f"part{len(names)}")
                call = f"{name}({', '.join(['at', *(x.rsplit(' ', 1)[1] for x in own)])});"
                turns = f"for (int at = 0; at < {prefix}blocks; ++at) {{"
                calls += ["#pragma unroll 1", turns, f"  {call}", "  __syncthreads();", "}"]
            count, calls = ("1", calls) if chain[1:] else (f"{prefix}blocks", [call])
            body += [
                f"if (at < {count}) {{",
                *indented([*calls, "return;"]),
                "}",
                f"at -= {count};",
            ]
        functions = list[str]()
        for (declared, lines), name in names.items():
            signature = f"INLINE void {name}({', '.join(['const int block', *declared])})"
            functions += [f"{signature} {{", *indented(lines), "}"]
        return Launch(
            "fused_group",
            sum(1 if chain[1:] else chain[0].blocks for chain in self.chains),
            THREADS,
            (*arguments,),
            (*parameters,),
            (*body[:-1],),
            (*dict.fromkeys(header for member in members for header in member.headers),),
            (*functions,),
            serial_blocks=sum(x.blocks for chain in self.chains if chain[1:] for x in chain),
        )


def fuse_horizontally(launches: Sequence[Launch]) -> list[Launch]:
    """Merge light kernels into as few launches as their dependencies allow."""
    result, waiting = list[Launch](), list[_FusedGroup]()
    for launch in launches:
        latest_first = reversed(range(len(waiting)))
        needed = next((n + 1 for n in latest_first if _any_conflict(waiting[n].members, launch)), 0)
        if launch.name == _HEAVY or launch.blocks > _MOST_BLOCKS:
            result += [*(group.launch() for group in waiting[:needed]), launch]
            del waiting[:needed]
        elif not any(group.take(launch) for group in waiting[max(needed - 1, 0) :]):
            waiting.append(_FusedGroup([[launch]]))
    return [*result, *(group.launch() for group in waiting)]


def _any_conflict(earlier: Iterable[Launch], launch: Launch) -> bool:
    return any(
        theirs.conflicts(own) for x in earlier for theirs in x.regions for own in launch.regions
    )
