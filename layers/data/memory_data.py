from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Shape
from ...formats.datasets.lists import fingerprint
from ...protos import caffe_pb2 as pb
from ..core.blob import Blob
from ..core.layer import exactly
from ..core.registry import register
from .source import Source

_BLOCK = "memory_data_param"


@register("MemoryData")
class MemoryData(Source):
    """Batches from the arrays given to `Net.set_input_arrays`, in order and wrapping around.

    Tops: data (N, C, H, W) and labels (N, 1, 1, 1). The arrays are not copied, so a change to
    them shows in the next pass.
    """

    top_count = exactly(2)
    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.memory_data_param
        sizes = {n: getattr(param, n) for n in ("batch_size", "channels", "height", "width")}
        if missing := [name for name, size in sizes.items() if not size]:
            raise self.error(f"set {' and '.join(missing)} in {_BLOCK}.", _BLOCK)
        shape = self.checked_shape(list(sizes.values()))
        self.inputs = [Blob(shape), Blob((param.batch_size,))]
        self._arrays: list[NDArray[Any]] = []
        self._row = 0
        self._awaited: pb.SourceProgress | None = None

    def set_arrays(self, data: NDArray[Any], labels: NDArray[Any]) -> None:
        """Set the arrays to read. The next pass starts at their first rows."""
        batch_size, *row = self.inputs[0].shape
        for name, array in (("data", data), ("labels", labels)):
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
                raise self.error(f"{name} must be a NumPy array of numbers.")
        if data.shape[1:] != tuple(row):
            expected = ", ".join(map(str, ["N", *row]))
            raise self.error(f"data must have shape ({expected}), but has {data.shape}.")
        if labels.shape[:1] != data.shape[:1] or labels.size != len(data):
            raise self.error(f"{len(data)} rows need one label each, but labels is {labels.shape}.")
        if len(data) == 0 or len(data) % batch_size:
            raise self.error(f"{len(data)} rows do not make whole batches of {batch_size}.")
        self._arrays, self._row = [data, labels], 0
        if self._awaited is not None:
            self.seek(self._awaited)

    def load(self) -> None:
        if not self._arrays:
            raise self.error("it has no data. Call set_input_arrays before the first pass.")
        self.inputs[1].reshape((self.inputs[0].shape[0], 1, 1, 1))  # only now, as in Caffe
        end = self._row + self.inputs[0].shape[0]
        for blob, array in zip(self.inputs, self._arrays, strict=True):
            self.backend.write(blob.data, array[self._row : end].reshape(blob.shape))
        self._row = end % len(self._arrays[0])

    def progress(self) -> pb.SourceProgress:
        if self._awaited is not None:
            return self._awaited
        return pb.SourceProgress(layer=self.name, fingerprint=self._digest(), records=self._row)

    def seek(self, progress: pb.SourceProgress) -> None:
        # A script may restore its solver before it gives the arrays.
        self._awaited = None if self._arrays else progress
        if self._arrays:
            is_same = progress.fingerprint == self._digest()
            self._row = progress.records % len(self._arrays[0]) if is_same else 0
            self._row -= self._row % self.inputs[0].shape[0]

    def _digest(self) -> bytes:
        return fingerprint([(array.shape, array[[0, -1]].tobytes()) for array in self._arrays])
