"""Lets a file be written from a back end's memory, with no copy of the whole on the host."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...backends.backend import Backend
from ...backends.ir.expr import Shape
from ...backends.ir.tensor import Tensor
from ...formats.models.blobs import StoredBlob

_CHUNK = 1 << 18  # values


class StreamedBlob(StoredBlob):
    """A StoredBlob backed by row-major tensors, which are read only on demand."""

    def __init__(self, backend: Backend, data: Tensor, diff: Tensor | None = None) -> None:
        self._backend, self._data, self._diff = backend, data, diff

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def has_diff(self) -> bool:
        return self._diff is not None

    @property
    def data(self) -> NDArray[np.float32]:
        return self._backend.read(self._data)

    @property
    def diff(self) -> NDArray[np.float32] | None:
        return None if self._diff is None else self._backend.read(self._diff)

    def chunks(self, of_diff: bool = False) -> Iterator[NDArray[np.float32]]:
        """Yield the values in chunks: views on a CPU, and one download at a time on a GPU."""
        tensor = self._diff if of_diff else self._data
        assert tensor is not None
        span = tensor.span
        for start in span[::_CHUNK]:
            memory = self._backend.memory(tensor.buffer)[start : min(start + _CHUNK, span.stop)]
            yield np.asarray(self._backend.download(memory), "<f4")
