"""How many cores this process may keep busy."""

import os
from functools import cache
from pathlib import Path
from typing import Any

_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _quota() or cores or 1)


@cache
def thread_pools() -> Any:
    """Return threadpoolctl's controller of other libraries' threads, such as those of BLAS."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _quota() -> int | None:
    """Return the container's CPU quota in cores, which may be far below the cores it sees."""
    try:
        allowed, period = map(int, _CPU_LIMIT.read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return None
    return -(-allowed // period)
