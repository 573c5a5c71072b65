"""What a back end provides, and the copying between its tensors and NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, NDArray

from ..errors import CupressoError
from .ir.ops import Op
from .ir.sizes import Size, SizeTrace
from .ir.tensor import Buffer, DType, Tensor
from .memory_limit import host_capacity

# NumPy has no bfloat16, and only kernels read such a buffer.
_NUMPY_TYPES: dict[DType, np.dtype[Any]] = {
    DType.BFLOAT16: np.dtype(np.uint16),
    DType.INT: np.dtype(np.int32),
    DType.BYTE: np.dtype(np.uint8),
}


@dataclass(frozen=True)
class Binding:
    """Where the buffers of a plan lie, and the values of its symbolic sizes."""

    workspace: Any
    offsets: Mapping[Buffer, int]  # of the temporaries in the workspace, in bytes
    memory: Mapping[Buffer, Any]  # of all other buffers
    sizes: SizeTrace | None


class Backend(ABC):
    """A back end's memory is a flat array that can be sliced, and viewed as another dtype."""

    name: str
    real: type[np.floating[Any]] = np.float32
    fuses = True
    joins_sums = False
    binds_sizes = False  # whether `lower` and `link` take symbolic sizes
    has_device_memory = False  # whether small data sets are worth uploading to it once
    has_bfloat16 = False  # whether its hardware multiplies in bfloat16

    @abstractmethod
    def describe(self) -> str:
        """Describe the device in a few words for the log."""

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Return `size` bytes of zeros, as uint8, aligned for any vector."""

    @abstractmethod
    def prepare(self, ops: Sequence[Op]) -> Callable[[], None]:
        """Return a function that runs lowered operations, whose buffers already have memory."""

    def link(self, ops: Sequence[Op], binding: Binding) -> Callable[[], None]:
        """Like `prepare`, but with symbolic sizes only `binding` says where the buffers lie."""
        return self.prepare(ops)

    def bound_memory(self, buffer: Buffer, binding: Binding) -> Any:
        if buffer in binding.memory:
            return binding.memory[buffer]
        start = binding.offsets[buffer]
        return binding.workspace[start : start + self.size_of(buffer)].view(self.dtype(buffer))

    @cached_property
    def capacity(self) -> float:
        """Return the most bytes that this back end could ever allocate."""
        return host_capacity()

    def check_room(self, size: int, what: str) -> None:
        if size > self.capacity:
            raise CupressoError(
                f"{what} needs at least {size / 1e6:,.0f} MB of memory, but there are only "
                f"{self.capacity / 1e6:,.0f} MB. `caffe check` shows each layer's share. If the "
                "batch is the cause, lower batch_size and raise iter_size to match."
            )

    def lower(self, op: Op) -> Sequence[Op]:
        """Rewrite `op` as operations that this back end has kernels for."""
        return [op]

    def float32_tensors(self, op: Op) -> Iterable[Tensor]:
        """Return the tensors of a fused operation that should not be stored in bfloat16."""
        return [*op.reads, *op.writes]

    def tune(self, ops: Sequence[Op], kept: Collection[Buffer]) -> list[Op]:
        """Return the lowered operations autotuned for their shapes. The results do not change."""
        return list(ops)

    def download(self, memory: Any) -> NDArray[Any]:
        """Wait for all work, and return the contents of `memory`, not necessarily as a copy."""
        return np.asarray(memory)

    def upload(self, memory: Any, array: NDArray[Any]) -> None:
        """Store a flat array of the same size and dtype. The caller may then reuse `array`."""
        memory[...] = array

    def copy(self, target: Any, source: Any) -> None:
        """Copy between two flat arrays of one size and dtype, both on this device."""
        target[...] = source

    def synchronize(self) -> None:  # noqa: B027 (most back ends finish before they return)
        """Wait for all work that has been started."""

    @property
    def is_idle(self) -> bool:
        """Return whether all work has finished, so that a download would not wait."""
        return True

    def run_with_next(self, run: Callable[[], None]) -> None:
        """Call `run`. The work that it starts may be held back, to be launched with the next."""
        run()

    def dtype(self, buffer: Buffer) -> np.dtype[Any]:
        if buffer.dtype is DType.REAL:
            return self._real_dtype
        return _NUMPY_TYPES[buffer.dtype]

    @cached_property
    def _real_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.real)

    def size_of(self, buffer: Buffer) -> int:
        """Return the buffer's size in bytes, at the symbolic sizes that are bound now."""
        size: Any = buffer.size
        return int(size.value if type(size) is Size else size) * self.dtype(buffer).itemsize

    def memory(self, buffer: Buffer) -> Any:
        """Return the flat array behind `buffer`, allocating a persistent one or moving it here."""
        if buffer.guests:
            buffer.before_use()
        if buffer.home is not None and buffer.home is not self:
            contents = buffer.home.download(buffer.memory)
            buffer.set_memory(None, None)
            with buffer.without_guests():
                self.upload(self.memory(buffer), contents)
        if buffer.memory is None:
            if not buffer.persistent:
                raise ValueError("a temporary has memory only in a plan that has run and keeps it")
            buffer.memory = self.allocate(self.size_of(buffer)).view(self.dtype(buffer))
            buffer.home = self
        return buffer.memory

    def read(self, tensor: Tensor, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return a row-major copy of the tensor, in `out` if that is given."""
        out = np.empty(tensor.shape, self.dtype(tensor.buffer)) if out is None else out
        if span := tensor.span:
            flat = self.download(self.memory(tensor.buffer)[span.start : span.stop])
            is_plain = tensor.is_row_major
            out[...] = flat.reshape(tensor.shape) if is_plain else strided(flat, tensor, span.start)
        return out

    def write(self, tensor: Tensor, values: ArrayLike) -> None:
        if tensor.size == 0:
            return
        buffer, span = tensor.buffer, tensor.span
        memory = self.memory(buffer)[span.start : span.stop]
        buffer.will_change(tensor.bounds)
        if not tensor.is_row_major:
            has_gaps = not tensor.is_dense(tensor.order)
            flat = (
                np.array(self.download(memory)) if has_gaps else np.empty(len(span), memory.dtype)
            )
            strided(flat, tensor, span.start)[...] = values
            self.upload(memory, flat)
        elif type(memory) is np.ndarray:
            memory.reshape(tensor.shape)[...] = values
        else:
            array = np.broadcast_to(np.asarray(values, memory.dtype), tensor.shape)
            self.upload(memory, np.ascontiguousarray(array).reshape(-1))
        if buffer.guests:
            buffer.after_change()


def strided(flat: NDArray[Any], tensor: Tensor, start: int = 0) -> NDArray[Any]:
    """Return `tensor` as a view of `flat`, which holds its buffer from element `start` on."""
    strides = [stride * flat.itemsize for stride in tensor.strides]
    return as_strided(flat[tensor.offset - start :], tensor.shape, strides)
