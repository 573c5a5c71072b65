from ..formats.database import open_database
from ..formats.datum import decode_batch
from ..formats.images import Channels
from ..formats.key_index import KeyIndex
from ..formats.lists import fingerprint
from .image_stream import ImageStream, Labelled
from .layer import Count
from .registry import register
from .stream import Position


@register("Data")
class Data(ImageStream):
    """Records from an LMDB or a LevelDB, in key order, through transform_param.

    Tops: images (N, C, H, W) and, if there is a second, labels (N). An encoded image keeps its
    own channels unless force_color or force_gray is set. first_record and num_records keep to a
    range of the records, and with shuffle each epoch has an order of its own.
    """

    top_count = Count(1, 2)
    block = "data_param"
    settings = (block, "transform_param")

    def open(self) -> None:
        param = self.spec.data_param
        if param.rand_skip:
            self.warn("rand_skip has no effect on a Data layer.", self.block, "rand_skip")
        self._channels = self._forced_channels()
        with self.blaming_source():
            backend = param.backend if param.HasField("backend") else None
            self._database = open_database(self.source, backend)
        self.fingerprint = self._database.fingerprint
        self._index = None
        if any(choice := (param.shuffle, param.first_record, param.num_records)):
            self._index = self._index_range()
            self.fingerprint = fingerprint([self.fingerprint, *choice], len(self._index))
        with self.blaming_source():
            start = self._index.at([0])[0] if self._index else None
            images, _ = decode_batch(self._database.read(start, 1)[0], self._channels)
        self.shape_like(images[0])

    def read(self, position: Position) -> tuple[Labelled, bytes | None]:
        with self.blaming_source():
            records, key = self._records(position)
            images, labels = decode_batch(records, self._channels)
        return (self.transform.cut(images, position.batches), labels), key

    def _records(self, position: Position) -> tuple[list[bytes], bytes | None]:
        if self._index is None:
            return self._database.read(position.key, self.batch_size)
        is_shuffled = self.spec.data_param.shuffle
        numbers = self.record_numbers(position.records, len(self._index), is_shuffled)
        return self._database.fetch(self._index.at(numbers)), None

    def _index_range(self) -> KeyIndex:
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
