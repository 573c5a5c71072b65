import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..backends.expr import Expr, Shape
from ..backends.program import Program
from ..backends.tensor import Tensor
from ..errors import CupressoError
from ..formats.database import open_database
from ..formats.datum import decode_batch
from ..protos import caffe_pb2 as pb
from ..protos.fields import given_fields
from .blob import Blob
from .layer import Count
from .read_ahead import ReadAhead
from .registry import register
from .source import Source
from .transform import Cut, Transform

log = logging.getLogger(__name__)

_BLOCK = "data_param"


@dataclass(frozen=True)
class _Position:
    key: bytes | None = None
    batches: int = 0


@dataclass(frozen=True)
class _Batch:
    images: Cut
    labels: NDArray[np.float32]


@register("Data")
class Data(Source):
    """Images, and labels if there is a second top, from a database in key order."""

    top_count = Count(1, 2)
    settings = (_BLOCK, "transform_param")

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.data_param
        if param.batch_size == 0:
            raise self.error(f"set batch_size in {_BLOCK}.", _BLOCK)
        for name in given_fields(param):
            if name in ("scale", "mean_file", "crop_size", "mirror"):
                message = f"{name} has no effect in {_BLOCK}. Move it to transform_param."
                self.warn(message, _BLOCK, name)
        if param.rand_skip:
            self.warn("rand_skip has no effect on a Data layer.", _BLOCK, "rand_skip")
        try:
            backend = param.backend if param.HasField("backend") else None
            self._database = open_database(param.source, backend)
        except CupressoError as error:
            raise self.error(str(error), _BLOCK, "source") from error
        self._transform = Transform(self)
        self._reader = ReadAhead(self._read, _Position())
        first = self._read_records(_Position(), 1)[0].images
        pixels = self._transform.staging(first.repeated(param.batch_size), None)
        self.inputs = [pixels, Blob((param.batch_size,))]

    def fill(self) -> None:
        # Caffe seeds its reader from the generator that then fills the weights.
        self.context.run.generator.bytes(4 * (3 if self._transform.is_random else 1))

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        pixels, labels = self.inputs
        return [self._transform.apply(pixels.data), labels.data][: len(self.spec.top)]

    def load(self) -> None:
        batch = self._reader.take()
        self.inputs[0] = self._transform.staging(batch.images, self.inputs[0])
        self._transform.load(batch.images, self.inputs[0])
        self.backend.write(self.inputs[1].data, batch.labels)
        self._reader.start_next()

    def progress(self) -> pb.SourceProgress:
        position, fingerprint = self._reader.position, self._database.fingerprint
        return pb.SourceProgress(
            layer=self.name, fingerprint=fingerprint, key=position.key, batches=position.batches
        )

    def seek(self, progress: pb.SourceProgress) -> None:
        is_same = progress.fingerprint == self._database.fingerprint
        if not is_same:
            log.info("%s has changed, so it is read from its first record", self._param.source)
        self._reader.seek(_Position(progress.key if is_same else None, progress.batches))

    def _read(self, position: _Position) -> tuple[_Batch, _Position]:
        return self._read_records(position, self._param.batch_size)

    def _read_records(self, position: _Position, count: int) -> tuple[_Batch, _Position]:
        try:
            records, key = self._database.read(position.key, count)
            images, labels = decode_batch(records)
        except CupressoError as error:
            raise self.error(str(error), _BLOCK, "source") from error
        batch = _Batch(self._transform.cut(images, position.batches), labels)
        return batch, _Position(key, position.batches + 1)
