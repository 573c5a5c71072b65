from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Expr
from ...backends.ir.program import Program
from ...backends.ir.tensor import DType, Tensor
from ...errors import CupressoError
from ...formats.databases.database import open_database
from ...formats.databases.datum import BadRecord, count_labels, decode_batch
from ...formats.databases.datum_framing import Images
from ...formats.databases.store import Index, record_name
from ...formats.datasets.lists import fingerprint
from ...formats.images import Channels
from ...protos import caffe_pb2 as pb
from ..core.blob import Blob
from ..core.layer import Count
from ..core.registry import register
from .device_dataset import DeviceDataset
from .image_stream import ImageStream, Labelled, Namer
from .stream import Position
from .transform import CroppedBatch


@register("Data")
class Data(ImageStream):
    """Records from an LMDB or a LevelDB, in key order, through transform_param.

    Tops: images (N, C, H, W) and, if there is a second, labels (N). An encoded image keeps its
    own channels unless force_color or force_gray is set. `first_record` and `num_records` select a
    range of the records, and `shuffle` gives each epoch a new order. As in caffe_ocr, each record
    may hold L labels, which are then (N, L, 1, 1).
    """

    top_count = Count(1, 2)
    block = "data_param"
    settings: ClassVar[tuple[str, ...]] = (block, "transform_param")

    def open(self) -> None:
        param = self.spec.data_param
        if param.rand_skip:
            self.warn("rand_skip has no effect on a Data layer.", self.block, "rand_skip")
        self.channels = self._forced_channels()
        with self.blaming_source():
            backend = param.backend if param.HasField("backend") else None
            self._database = open_database(self.source, backend)
        self.fingerprint = self._database.fingerprint
        choice = param.shuffle, param.first_record, param.num_records
        self._index = self._index_range() if any(choice) or self.context.shard.count > 1 else None
        if self._index and any(choice):
            self.fingerprint = fingerprint([self.fingerprint, *choice], len(self._index))
        with self.blaming_source():
            start = self._index.keys([0])[0] if self._index else None
            records, _ = self._database.read(start, 1)
            self._label_count = count_labels(records[0])
        self.shape_like_record(records[0], partial(self._name_after, start))
        self._device_dataset: DeviceDataset | None = None
        self._has_origins = False  # whether the device has crop origins that never change
        self._may_upload = (
            self.backend.has_device_memory and self._label_count == 1 and not self.extra_transforms
        )

    def shape_like_record(self, record: bytes, name: Namer) -> None:
        with self.blaming_source():
            images, _ = self._decode([record], name)
        self.shape_like(images[0], self._label_count)

    def load(self) -> None:
        if self._may_upload:  # This waits until now, since a net may be built and never run.
            self._may_upload = False
            self._upload()
        if not self._device_dataset:
            super().load()
            return
        # Choosing records takes less time than handing that to another thread.
        position, shard = self._reader.position, self.context.shard
        self._choose(
            shard.number(position.batches), position.records + shard.rank * self.batch_size
        )
        self._reader.seek(
            Position(position.batches + 1, position.records + shard.count * self.batch_size)
        )

    def progress(self) -> pb.SourceProgress:
        progress = super().progress()
        if self._device_dataset:  # A run that reads by key may resume from here.
            progress.key = self._keys[progress.records % len(self._keys)]
        return progress

    def close(self) -> None:
        self._reader.wait()
        self._database.close()

    def read(self, position: Position) -> tuple[Labelled, bytes | None]:
        if self._index is None:
            with self.blaming_source():
                records, key = self._database.read(position.key, self.batch_size)
            return self.make_batch(records, position, partial(self._name_after, position.key)), key
        total, shard = len(self._index), self.context.shard
        numbers = self.record_numbers(position.records, total, self.spec.data_param.shuffle)
        # A run that reads by key may resume from here.
        following = position.records + (shard.count - shard.rank) * self.batch_size
        with self.blaming_source():
            (key,) = self._index.keys([following % total])
        with self.blaming_source():
            records = self._index.values(numbers)
        return self.make_batch(
            records, position, partial(self._name_among, self._index, numbers)
        ), key

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        if not self._device_dataset:
            return super().forward(ops, bottoms)
        (numbers, origins), shape = bottoms, self._device_dataset.shape
        pixels = self._device_dataset.pixels(numbers, self.transform.offsets(shape, origins))
        tops = (
            self.transform.apply(pixels, origins, is_cropped=False),
            self._device_dataset.labels(numbers),
        )
        return tops[: len(self.spec.top)]

    def name_record(self, taken: int, number: int) -> str:
        index = self._index or self._index_range()
        numbers = self.record_numbers(taken, len(index), self.spec.data_param.shuffle)
        return self._name_among(index, numbers, number)

    def make_batch(self, records: list[bytes], position: Position, name: Namer) -> Labelled:
        with self.blaming_source():
            images, labels = self._decode(records, name)
        return self.crop(images, position, name), labels

    def _decode(self, records: list[bytes], name: Namer) -> tuple[Images, NDArray[np.float32]]:
        try:
            return decode_batch(records, self.channels, self._label_count)
        except BadRecord as error:
            raise CupressoError(f"{name(error.number)}: {error}") from error

    def _name_after(self, start: bytes | None, number: int) -> str:
        return record_name(self.source, self._database.read(start, number)[1])

    def _name_among(self, index: Index, numbers: Sequence[int], number: int) -> str:
        return record_name(self.source, index.keys([numbers[number]])[0])

    def _choose(self, batch: int, taken: int) -> None:
        """Tell the device which of its records make a batch, and where to crop them."""
        assert self._device_dataset
        dataset, transform = self._device_dataset, self.transform
        numbers = self.record_array(taken, dataset.count, self.spec.data_param.shuffle)
        if self._has_origins:
            self.backend.write(self.inputs[0].data, numbers)
            return
        origins = transform.origins(dataset.shape, len(numbers), batch)
        transform.load(CroppedBatch(numbers, origins), self.inputs[0], is_cropped=False)
        self._has_origins = not transform.is_random

    def _upload(self) -> None:
        count = len(self._index or self._database)

        def batches() -> Iterator[tuple[Any, NDArray[Any]]]:
            index = self._index = self._index or self._index_range()
            for start in range(0, count, 1024):
                numbers = range(count)[start : start + 1024]
                yield self._decode(index.values(numbers), partial(self._name_among, index, numbers))

        with self.blaming_source():
            self._device_dataset = DeviceDataset.of(
                self.backend, count, self.first_shape, batches()
            )
        if self._device_dataset:
            assert self._index
            with self.blaming_source():
                self._keys = self._index.keys(range(count))
            self.inputs = [Blob((self.batch_size,), dtype=DType.INT), self.transform.origins_blob]

    def _index_range(self) -> Index:
        first, count = self.spec.data_param.first_record, self.spec.data_param.num_records
        with self.blaming_source():
            index = self._database.index(first, first + count if count else None)
            if len(index) >= max(count, 1):
                return index
            total = len(self._database)
        if first >= total:
            fact, field = f"first_record is {first}", "first_record"
            remedy = f"Records count from 0, so the last is {total - 1}."
        else:
            fact, field = f"the range is {count} records from record {first} on", "num_records"
            remedy = f"Set num_records to at most {total - first}."
        message = f"{fact}, but {self.source} holds only {total}. {remedy}"
        raise self.error(message, self.block, field)

    def _forced_channels(self) -> Channels:
        transform = self.spec.transform_param
        is_color = transform.force_color or self.spec.data_param.force_encoded_color
        if is_color and transform.force_gray:
            raise self.error("force either colour or grey, not both.", "transform_param")
        if transform.force_gray:
            return Channels.GRAY
        return Channels.COLOR if is_color else Channels.STORED
