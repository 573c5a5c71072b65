"""The CUDA back end. It uses CuPy only for memory, a stream, compilation and graphs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import groupby, pairwise
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...errors import CupressoError
from ..backend import Backend
from ..ir.loop import Loop, unrolled
from ..ir.ops import Host, Mark, Op
from ..ir.precision import Precision
from ..ir.tensor import Buffer, DType, Tensor
from .codegen.horizontal_fusion import fuse_horizontally
from .codegen.kernel import Launch, Region
from .kernels import primitives, unpack
from .kernels.gemm import Gemm
from .kernels.merging import merged
from .runtime.device import (
    GpuOutOfMemory,
    GpuUnavailable,
    cupy_for,
    device_summary,
    first_line,
    import_nccl,
    nvrtc_hint,
)
from .runtime.graphs import Call, Work
from .runtime.queue import MAX_PART_WORDS, Joined, Queue
from .runtime.tuning import with_best_tile, with_likely_tile
from .runtime.uploads import Uploader

COMPILER_OPTIONS = (
    # Entry points fill their structs by name, which C++ allows from this version on.
    "--std=c++20",
    # Only products fuse a multiplication with an addition. A formula then gives the same bits
    # whichever kernel it has been merged into.
    "--fmad=false",
)
_FIRST_WITH_TENSOR_CORES = 8  # the major compute capability that brought TF32 and bf16
_WORDS = (DType.REAL, DType.INT)
_OUT_OF_MEMORY = 2  # the status of both cudaErrorMemoryAllocation and CUDA_ERROR_OUT_OF_MEMORY


class CudaBackend(Backend):
    """Runs all work in order on its own stream. Any thread may call any method.

    If `eager` is set, work prepared afterwards launches kernel by kernel, not as a graph.
    """

    name = "cuda"
    eager = False
    joins_sums = True
    has_device_memory = True

    def __init__(self, device: int = 0, uses_tf32: bool = False) -> None:
        self.device, self.uses_tf32 = device, uses_tf32
        self._cupy = cupy = cupy_for(device)
        self.checked: set[Precision] = set()  # in which its kernels have passed the self-check
        self._functions: dict[str, Any] = {}
        # The lock keeps one thread's launch out of a graph that another thread is capturing.
        self._lock = RLock()
        try:
            self._summary = device_summary(device)
            major = cupy.cuda.runtime.getDeviceProperties(device)["major"]
            self.has_bfloat16 = major >= _FIRST_WITH_TENSOR_CORES
            self.uses_tf32 &= self.has_bfloat16
            with self._device():
                self._stream = cupy.cuda.Stream(non_blocking=True)
                self._uploader = Uploader(cupy, self._stream)
            self._queue, self._postpones = Queue(self._stream, self._uploader), False
        except RuntimeError as error:
            raise GpuUnavailable(f"GPU {device} does not open ({first_line(error)}).") from error
        self._try_a_kernel()

    def describe(self) -> str:
        return f"{self._summary}, TF32" if self.uses_tf32 else self._summary

    @property
    def versions(self) -> tuple[int, ...]:
        """Return the version of CUDA that the driver has, and that of NVRTC."""
        return self._cupy.cuda.runtime.driverGetVersion(), *self._cupy.cuda.nvrtc.getVersion()

    @cached_property
    def capacity(self) -> float:
        return float(self._cupy.cuda.runtime.getDeviceProperties(self.device)["totalGlobalMem"])

    def allocate(self, size: int) -> Any:
        with self._allocating(f"{size / 2**20:,.1f} MiB more are needed"):
            # An empty CuPy array has a null pointer, so always allocate a few bytes.
            memory = self._cupy.empty(max(size, 16), np.uint8)
            memory.data.memset_async(0, memory.size, self._stream)
            return memory[:size]

    def float32_tensors(self, op: Op) -> Iterable[Tensor]:
        return primitives.float32_tensors(op)

    def lower(self, op: Op) -> Sequence[Op]:
        return primitives.lower(op, self.uses_tf32)

    def specialise(self, ops: Sequence[Op], kept: Collection[Buffer]) -> list[Op]:
        """Merge lowered operations, and choose each GEMM's tile for its shapes."""
        return [
            with_best_tile(op, self) if isinstance(op, Gemm) else _with_likely_tiles(op)
            for op in merged(ops, kept)
        ]

    def tune(self, ops: Sequence[Op], kept: Collection[Buffer]) -> list[Op]:
        result: list[Op] = []
        groups = groupby(self.specialise(ops, kept), lambda op: isinstance(op, Host | Loop | Mark))
        for is_apart, group in groups:
            if is_apart:
                result += group
            else:
                launches = (launch for op in group for launch in primitives.launches(op))
                result += fuse_horizontally([launch for launch in launches if launch.blocks])
        return result

    def prepare(self, ops: Sequence[Op]) -> Callable[[], None]:
        launches_of = cache(primitives.launches)  # A loop repeats the same operations.
        with self._allocating("kernels and their graph need more"):
            calls = []
            for launch in (each for op in unrolled(ops) for each in launches_of(op)):
                self._compile(launch)
                if launch.blocks:
                    calls.append(self._bind(launch))
            return partial(self._launch, Work(calls, self._stream, self.eager))

    def run_with_next(self, run: Callable[[], None]) -> None:
        with self._lock:
            was_postponing, self._postpones = self._postpones, True
            try:
                run()
            finally:
                self._postpones = was_postponing

    def write(self, tensor: Tensor, values: ArrayLike) -> None:
        """Hold back the contents of a small buffer, so that all of a step's make one upload."""
        buffer = tensor.buffer
        is_small = 0 < tensor.size == buffer.size <= MAX_PART_WORDS and buffer.dtype in _WORDS
        if not (is_small and tensor.is_row_major and buffer.home is self) or buffer.guests:
            super().write(tensor, values)
            return
        buffer.will_change()
        memory = buffer.memory
        array = np.empty(tensor.shape, memory.dtype)
        array[...] = values
        with self._lock:
            if not self._queue.hold(memory, array):
                self.upload(memory, array.reshape(-1))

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

    @property
    def is_idle(self) -> bool:
        with self._lock, self._device():
            return self._queue.is_empty and bool(self._stream.done)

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
        """Make this GPU and its stream current, and give the stream all that has been held back."""
        with self._lock, self._device(), self._stream:
            self._queue.flush()
            yield

    def _launch(self, work: Work) -> None:
        """This is all that a step calls, so it switches devices only if it has to."""
        with self._lock:
            if self._postpones:
                self._queue.postponed.append(work)
            elif self._cupy.cuda.runtime.getDevice() == self.device:
                self._queue.launch(work, self._join)
            else:
                with self._device():
                    self._queue.launch(work, self._join)

    def _join(self, memories: Sequence[Any], works: Sequence[Work]) -> Joined:
        def words(memory: Any) -> Tensor:
            buffer = Buffer(memory.size, DType.INT, memory=memory.view(np.int32))
            return Tensor(buffer, (buffer.size,), (1,))

        with self._stream, self._explaining_memory("a graph needs more"):
            calls = [call for work in works for call in work.calls]
            inbox = self._inbox[: 4 * sum(memory.size for memory in memories)]
            if memories:
                launch = unpack.launch(words(inbox.view(np.int32)), list(map(words, memories)))
                calls.insert(0, self._bind(launch))
            return Joined(Work(calls, self._stream), inbox, memories)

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
        with self._current(), self._explaining_memory(need):
            self._cupy.get_default_memory_pool().free_all_blocks()
            yield

    @contextmanager
    def _explaining_memory(self, need: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and getattr(error, "status", None) != _OUT_OF_MEMORY:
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

    def _bind(self, launch: Launch) -> Call:
        self._compile(launch)
        arguments = tuple(self._array(x) if isinstance(x, Region) else x for x in launch.arguments)
        return Call(self._functions[launch.source], (launch.blocks,), (launch.threads,), arguments)

    def _array(self, region: Region) -> Any:
        if region.stop == 0:  # The kernel never follows this pointer.
            return self._inbox[:0].view(self.dtype(region.buffer))
        return self.memory(region.buffer)[region.start : region.stop]

    def _try_a_kernel(self) -> None:
        """Run a trial kernel, because CuPy loads NVRTC only when it first compiles."""
        source, target = (Tensor.dense((1,), DType.INT, persistent=True) for _ in range(2))
        try:
            self._inbox = self.allocate(unpack.MAX_PARTS * MAX_PART_WORDS * 4)
            self.prepare([unpack.launch(source, [target])])()
            self.synchronize()
        except CupressoError as error:
            raise GpuUnavailable(str(error)) from error
        except Exception as error:  # CuPy's errors for this have no common base
            raise GpuUnavailable(
                f"{self._summary} cannot run a trial kernel ({first_line(error)}). "
                f"NVRTC is missing, or its version does not suit. {nvrtc_hint(self.device)}"
            ) from error


def _with_likely_tiles(op: Op) -> Op:
    """A loop's products are too short to time."""
    if not isinstance(op, Loop):
        return op
    return replace(
        op, body=tuple(with_likely_tile(x) if isinstance(x, Gemm) else x for x in op.body)
    )
