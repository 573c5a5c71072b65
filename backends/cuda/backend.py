"""The CUDA back end. It uses CuPy only for memory, a stream, compilation and graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby, pairwise
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ..backend import Backend
from ..ir.expr import Constant
from ..ir.loop import Loop, unrolled
from ..ir.ops import Host, Map, Mark, Op
from ..ir.tensor import Tensor
from .codegen.horizontal_fusion import fuse_horizontally
from .codegen.kernel import Launch, Region
from .kernels import primitives
from .kernels.gemm import Gemm
from .runtime.device import (
    GpuOutOfMemory,
    GpuUnavailable,
    cupy_for,
    device_summary,
    first_line,
    import_nccl,
    nvrtc_hint,
)
from .runtime.tuning import with_best_tile
from .runtime.uploads import Uploader

# Entry points fill their structs by name, which C++ allows from this version on.
COMPILER_OPTIONS = ("--std=c++20",)
_OUT_OF_MEMORY = 2  # the status of both cudaErrorMemoryAllocation and CUDA_ERROR_OUT_OF_MEMORY


class _Call(NamedTuple):
    """A kernel launch in the form that CuPy takes. The arguments keep their memory alive."""

    function: Any
    grid: tuple[int]
    block: tuple[int]
    arguments: tuple[Any, ...]


class CudaBackend(Backend):
    """Runs all work in order on its own stream. Any thread may call any method.

    If `eager` is set, work prepared afterwards launches kernel by kernel, not as a graph.
    """

    name = "cuda"
    eager = False
    has_device_memory = True

    def __init__(self, device: int = 0, uses_tf32: bool = False) -> None:
        self.device, self.uses_tf32 = device, uses_tf32
        self._cupy = cupy = cupy_for(device)
        self._functions: dict[str, Any] = {}
        # The lock keeps one thread's launch out of a graph that another thread is capturing.
        self._lock = RLock()
        try:
            self._summary = device_summary(device)
            with self._device():
                self._stream = cupy.cuda.Stream(non_blocking=True)
                self._uploader = Uploader(cupy, self._stream)
        except RuntimeError as error:
            raise GpuUnavailable(f"GPU {device} does not open ({first_line(error)}).") from error
        self._try_a_kernel()

    def describe(self) -> str:
        return f"{self._summary}, TF32" if self.uses_tf32 else self._summary

    @cached_property
    def capacity(self) -> float:
        return float(self._cupy.cuda.runtime.getDeviceProperties(self.device)["totalGlobalMem"])

    def allocate(self, size: int) -> Any:
        with self._allocating(f"{size / 2**20:,.1f} MiB more are needed"):
            # An empty CuPy array has a null pointer, so always allocate a few bytes.
            memory = self._cupy.empty(max(size, 16), np.uint8)
            memory.data.memset_async(0, memory.size, self._stream)
            return memory[:size]

    def lower(self, op: Op) -> Sequence[Op]:
        return [
            replace(part, uses_tf32=self.uses_tf32) if isinstance(part, Gemm) else part
            for part in primitives.lower(op)
        ]

    def tune(self, ops: Sequence[Op]) -> list[Op]:
        result: list[Op] = []
        for is_apart, group in groupby(ops, lambda op: isinstance(op, Host | Loop | Mark)):
            if is_apart:
                result += group
                continue
            best = (with_best_tile(op, self) if isinstance(op, Gemm) else op for op in group)
            result += fuse_horizontally(
                [x for op in best for x in primitives.launches(op) if x.blocks]
            )
        return result

    def prepare(self, ops: Sequence[Op]) -> Callable[[], None]:
        launches_of = cache(primitives.launches)  # A loop repeats the same operations.
        with self._allocating("kernels and their graph need more"):
            # Nothing may be compiled or allocated under capture, so all of that comes first.
            launches = (launch for op in unrolled(ops) for launch in launches_of(op))
            calls = [self._bind(launch) for launch in launches if launch.blocks]
            graph = None if self.eager else self._capture(calls)

        # A graph holds raw addresses. This closure keeps their memory alive through `calls`.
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

    def copy(self, target: Any, source: Any) -> None:
        with self._current():
            target.data.copy_from_device_async(
                source.data, source.size * source.dtype.itemsize, self._stream
            )

    def synchronize(self) -> None:
        with self._current():
            self._stream.synchronize()

    def seconds(self, run: Callable[[], None], rounds: int) -> list[float]:
        """Time each of several calls of `run` by the GPU's own clock.

        Nothing waits between the calls, so from the second on the host's delays are mostly hidden.
        """
        with self._current():
            events = [self._stream.record()]
            for _ in range(rounds):
                run()
                events.append(self._stream.record())
            events[-1].synchronize()
            return [self._cupy.cuda.get_elapsed_time(*lap) / 1000 for lap in pairwise(events)]

    def communicator(self, size: int, name: bytes, rank: int) -> Any:
        with self._allocating("NCCL needs more"):
            return import_nccl().NcclCommunicator(size, name, rank)

    def all_reduce(self, communicator: Any, memory: Any) -> None:
        """Enqueue an in-place sum over all ranks on the stream, without waiting for it."""
        nccl, address = import_nccl(), memory.data.ptr
        with self._current():
            communicator.allReduce(
                address, address, memory.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr
            )

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Make this GPU and its stream current. Both are settings of the calling thread."""
        with self._lock, self._device(), self._stream:
            yield

    def _device(self) -> Any:
        """Return a context manager that makes this GPU current, and opens no other.

        On exit CuPy sets the thread's earlier device again, and setting a device opens it. A thread
        that has used none counts as being on GPU 0, so such a thread moves to this GPU for good.
        """
        device = self._cupy.cuda.Device(self.device)
        if not self._cupy.cuda.driver.ctxGetCurrent():
            device.use()
        return device

    @contextmanager
    def _allocating(self, need: str) -> Iterator[None]:
        """Like `_current`, but explain running out of memory. `need` goes into the message.

        CuPy's pool keeps freed blocks from the driver, and would cut a small array from a large
        block and so pin all of it. Emptying the pool first costs little, since no step allocates.
        """
        with self._current():
            self._cupy.get_default_memory_pool().free_all_blocks()
            try:
                yield
            except (MemoryError, RuntimeError) as error:
                status = getattr(error, "status", None)
                if isinstance(error, RuntimeError) and status != _OUT_OF_MEMORY:
                    raise
                free, total = self._cupy.cuda.runtime.memGetInfo()
                raise GpuOutOfMemory(
                    f"GPU {self.device} is out of memory: {need}, "
                    f"and {free / 2**20:,.1f} of {total / 2**20:,.1f} MiB are free. "
                    "Lower batch_size; raising iter_size to match gives the same training."
                ) from None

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
            # End the capture even after an error, or the stream would record all later work.
            graph = self._stream.end_capture()
        return graph

    def _try_a_kernel(self) -> None:
        """Run a trial kernel, because CuPy loads NVRTC only when it first compiles."""
        probe = Tensor.dense((1,), persistent=True)
        try:
            self.prepare([Map((probe,), (Constant(1.0),))])()
            self.synchronize()
        except CupressoError as error:
            raise GpuUnavailable(str(error)) from error
        except Exception as error:  # CuPy's errors for this have no common base
            raise GpuUnavailable(
                f"{self._summary} cannot run a trial kernel ({first_line(error)}). "
                f"NVRTC is missing, or its version does not suit. {nvrtc_hint(self.device)}"
            ) from error


def _enqueue(calls: Sequence[_Call]) -> None:
    for call in calls:
        call.function(call.grid, call.block, call.arguments)
