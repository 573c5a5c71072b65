from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ...backends.ir.expr import Shape
from ...protos import caffe_pb2 as pb
from ..core.blob import Blob
from ..core.fillers import Generator
from ..core.python_blob import LiveBlob
from ..core.registry import register
from .source import Source

_BLOCK = "dummy_data_param"
T = TypeVar("T")


@register("DummyData")
class DummyData(Source):
    """Fills its tops with fillers. Random ones are drawn again for each pass."""

    settings = (_BLOCK,)
    takes_input = True

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.dummy_data_param
        legacy = {name: getattr(param, name) for name in ("num", "channels", "height", "width")}
        sizes: Sequence[Sequence[int]]
        if not any(legacy.values()):
            sizes = [shape.dim for shape in self._for_each_top(param.shape, "shape")]
        elif param.shape:
            raise self.error("give either shape or num, channels, height and width.", _BLOCK)
        else:
            sizes = list(zip(*map(self._for_each_top, legacy.values(), legacy), strict=True))
        fillers = self._for_each_top(param.data_filler or [pb.FillerParameter()], "data_filler")
        self.inputs = [
            Blob(shape, self.filler(filler, shape))
            for shape, filler in zip(map(self.checked_shape, sizes), fillers, strict=True)
        ]
        self._batches = 0

    def fill(self) -> None:
        for blob in self.inputs:
            if blob.filler and blob.filler.is_constant and blob.filler.spec.value:
                self.backend.write(blob.data, blob.filler.spec.value)

    @property
    def constant_tops(self) -> list[str]:
        tops = zip(self.spec.top, self.inputs, strict=True)
        return [name for name, blob in tops if blob.filler and blob.filler.is_constant]

    def load(self) -> None:
        drawn = [(b, b.filler) for b in self.inputs if b.filler and not b.filler.is_constant]
        if drawn:
            generator = Generator(
                [
                    self.context.session.seed,
                    self.rng_stream,
                    self.context.shard.number(self._batches),
                ]
            )
            for blob, filler in drawn:
                self.backend.write(blob.data, filler.values(blob.shape, generator))
        self._batches += 1

    def progress(self) -> pb.SourceProgress:
        return pb.SourceProgress(layer=self.name, batches=self._batches)

    def seek(self, progress: pb.SourceProgress) -> None:
        self._batches = progress.batches

    def _for_each_top(self, values: Sequence[T], name: str) -> list[T]:
        tops = len(self.spec.top)
        if len(values) not in (1, tops):
            raise self.error(f"give {name} once, or once for each of the {tops} tops.", _BLOCK)
        return [values[top % len(values)] for top in range(tops)]


class OverwrittenConstant:
    """Restores a constant top that in-place layers overwrite.

    To Python the constant and their result are one array. Scripts also use such a top as an
    input, so any contents other than that result become the new constant.
    """

    def __init__(self, blob: LiveBlob) -> None:
        self._blob = blob
        self._constant = self._result = blob.data.copy()

    def note_result(self) -> None:
        """Call this after an in-place layer has written to the blob."""
        self._result = self._blob.data.copy()

    def restore(self) -> None:
        """Call this before the DummyData layer runs."""
        data = self._blob.data
        if (
            np.array_equal(data, self._result, equal_nan=True)
            and data.shape == self._constant.shape
        ):
            data[...] = self._constant
        else:
            self._constant = data.copy()
        self._result = self._constant
