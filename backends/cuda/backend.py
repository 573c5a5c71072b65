"""Memory, the stream and graphs: all that this back end asks of CuPy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ..backend import Backend
from ..expr import Constant
from ..loop import Loop, unrolled
from ..ops import Host, Map, Mark, Op
from ..tensor import Tensor
from . import primitives
from .bundles import bundled
from .device import INSTALL_HINT, GpuUnavailable, cupy_for, device_summary, first_line, import_nccl
from .kernel import Launch, Region
from .products import Product
from .tuning import with_best_tile
from .uploads import Uploader

# Entry points fill their structs by name, which C++ allows from this version on.
COMPILER_OPTIONS = ("--std=c++20",)


class _Call(NamedTuple):
    """A launch as CuPy takes it. The arguments keep their memory alive."""

    function: Any
    grid: tuple[int]
    block: tuple[int]
    arguments: tuple[Any, ...]


class CudaBackend(Backend):
    """All work goes in order onto one stream of its own. Any thread may call any method.

    With `eager` set, what is prepared from then on launches kernel by kernel, not as a graph.
    """

    name = "cuda"
    eager = False
    keeps_data = True

    def __init__(self, device: int = 0, uses_tf32: bool = False) -> None:
        self.device, self.uses_tf32 = device, uses_tf32
        self._cupy = cupy = cupy_for(device)
        self._functions: dict[str, Any] = {}
        # Without it, one thread's launch could end up in the graph that another is capturing.
        self._lock = RLock()
        try:
            self._summary = device_summary(device)
            with cupy.cuda.Device(device):
                self._stream = cupy.cuda.Stream(non_blocking=True)
                self._uploader = Uploader(cupy, self._stream)
        except RuntimeError as error:
            raise GpuUnavailable(f"GPU {device} does not open ({first_line(error)}).") from error
        self._try_a_kernel()

    def describe(self) -> str:
        return self._summary + ", TF32" * self.uses_tf32

    @cached_property
    def capacity(self) -> float:
        return float(self._cupy.cuda.runtime.getDeviceProperties(self.device)["totalGlobalMem"])

    def allocate(self, size: int) -> Any:
        with self._current():
            try:
                # An empty CuPy array has a null pointer, so even nothing gets a few bytes.
                memory = self._cupy.empty(max(size, 16), np.uint8)
            except MemoryError:
                free, total = self._cupy.cuda.runtime.memGetInfo()
                raise CupressoError(
                    f"GPU {self.device} is out of memory: {size / 2**20:,.1f} MiB more are needed, "
                    f"and {free / 2**20:,.1f} of {total / 2**20:,.1f} MiB are free. "
                    "Lower batch_size; raising iter_size to match gives the same training."
                ) from None
            memory.data.memset_async(0, memory.size, self._stream)
            return memory[:size]

    def lower(self, op: Op) -> Sequence[Op]:
        return [
            replace(part, uses_tf32=self.uses_tf32) if isinstance(part, Product) else part
            for part in primitives.lower(op)
        ]

    def tune(self, ops: Sequence[Op]) -> list[Op]:
        result: list[Op] = []
        for is_apart, group in groupby(ops, lambda op: isinstance(op, Host | Loop | Mark)):
            if is_apart:
                result += group
                continue
            best = (with_best_tile(op, self) if isinstance(op, Product) else op for op in group)
            result += bundled([x for op in best for x in primitives.launches(op) if x.blocks])
        return result

    def prepare(self, ops: Sequence[Op]) -> Callable[[], None]:
        launches_of = cache(primitives.launches)  # for the turns of a loop
        with self._current():
            # Nothing may be compiled or allocated under capture, so all of that comes first.
            launches = (launch for op in unrolled(ops) for launch in launches_of(op))
            calls = [self._bind(launch) for launch in launches if launch.blocks]
            graph = None if self.eager else self._capture(calls)

        # A graph holds bare addresses. By holding `calls`, this function owns what they point to.
        def run() -> None:
            with self._current():
                if graph is None:
                    _enqueue(calls)
                else:
                    graph.launch(stream=self._stream)

        return run

    def download(self, memory: Any) -> NDArray[Any]:
        with self._current():
            array: NDArray[Any] = memory.get(stream=self._stream, blocking=True)
            return array

    def upload(self, memory: Any, array: NDArray[Any]) -> None:
        with self._current():
            self._uploader.upload(memory, array)

    def synchronize(self) -> None:
        with self._current():
            self._stream.synchronize()

    def communicator(self, size: int, name: bytes, rank: int) -> Any:
        with self._current():
            return import_nccl().NcclCommunicator(size, name, rank)

    def all_reduce(self, communicator: Any, memory: Any) -> None:
        """In the stream's order, and without waiting."""
        nccl, address = import_nccl(), memory.data.ptr
        with self._current():
            communicator.allReduce(
                address, address, memory.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr
            )

    @contextmanager
    def _current(self) -> Iterator[None]:
        """CUDA keeps the current device, and CuPy the current stream, for each thread."""
        with self._lock, self._cupy.cuda.Device(self.device), self._stream:
            yield

    def _compile(self, launch: Launch) -> None:
        if launch.source not in self._functions:
            module = self._cupy.RawModule(code=launch.source, options=COMPILER_OPTIONS)
            self._functions[launch.source] = module.get_function(launch.name)

    def _bind(self, launch: Launch) -> _Call:
        self._compile(launch)
        arguments = tuple(
            self.memory(value.buffer)[value.start : value.stop]
            if isinstance(value, Region)
            else value
            for value in launch.arguments
        )
        return _Call(self._functions[launch.source], (launch.blocks,), (launch.threads,), arguments)

    def _capture(self, calls: Sequence[_Call]) -> Any:
        self._stream.begin_capture()
        try:
            _enqueue(calls)
        finally:
            # Even after an error, or the stream would swallow all later work.
            graph = self._stream.end_capture()
        return graph

    def _try_a_kernel(self) -> None:
        """CuPy loads NVRTC only when it first compiles, so only compiling shows that it works."""
        probe = Tensor.dense((1,), persistent=True)
        try:
            self.prepare([Map((probe,), (Constant(1.0),))])()
            self.synchronize()
        except CupressoError as error:
            raise GpuUnavailable(str(error)) from error
        except Exception as error:  # CuPy's errors for this have no common base
            raise GpuUnavailable(
                f"{self._summary} cannot run a trial kernel ({first_line(error)}). "
                f"NVRTC is missing, or its version does not support this card. {INSTALL_HINT}"
            ) from error


def _enqueue(calls: Sequence[_Call]) -> None:
    for call in calls:
        call.function(call.grid, call.block, call.arguments)
