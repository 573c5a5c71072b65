"""A CuPy that does nothing, on which plans can be made and the host's share of a step timed."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from math import inf
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from cupresso.backends.cuda import CudaBackend
from cupresso.backends.ir.precision import Precision

calls = Counter[str]()
"""How often an upload, a graph and a kernel have been launched."""


def _nothing(*arguments: Any, **keywords: Any) -> None:
    pass


def _counting(name: str) -> Callable[..., None]:
    def count(*arguments: Any, **keywords: Any) -> None:
        calls[name] += 1

    return count


class _Array(np.ndarray[Any, Any]):
    """Its pages are never touched, so even a large net takes no memory."""

    data: Any = SimpleNamespace(memset_async=_nothing, copy_from_device_async=_nothing)
    set = _counting("uploads")

    def get(self, stream: Any, blocking: bool) -> Any:
        return np.zeros(self.shape, self.dtype)


class _Stream(nullcontext[None]):
    """It also stands for a device, and for an event."""

    done = True
    use = begin_capture = synchronize = _nothing

    def __init__(self, device: int = 0, non_blocking: bool = False) -> None:
        super().__init__()

    def end_capture(self) -> Any:
        return SimpleNamespace(launch=_counting("graphs"))

    def record(self) -> "_Stream":
        return self


def idle_backend(uses_tf32: bool = False) -> CudaBackend:
    """Return a back end for an H100. No GEMM can be timed, so each gets its likely tile."""
    card = {"name": b"no card", "major": 9, "minor": 0, "totalGlobalMem": 80 * 2**30}
    runtime = SimpleNamespace(
        getDeviceCount=lambda: 1, getDevice=lambda: 0, getDeviceProperties=lambda device: card
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(ctxGetCurrent=lambda: 1),
        Device=_Stream,
        Stream=_Stream,
        alloc_pinned_memory=lambda size: np.empty(size, np.uint8),
        get_elapsed_time=lambda start, end: inf,
    )
    module = SimpleNamespace(get_function=lambda name: _counting("kernels"))
    cupy = SimpleNamespace(
        cuda=cuda,
        empty=lambda size, dtype: np.empty(size, dtype).view(_Array),
        RawModule=lambda code, options: module,
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=_nothing),
    )
    with patch.dict(sys.modules, cupy=cupy):
        backend = CudaBackend(uses_tf32=uses_tf32)
    backend.checked.update(Precision)  # No kernel runs, so there is nothing to check.
    return backend
