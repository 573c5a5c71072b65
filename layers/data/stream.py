"""The base of layers that read files, with prefetching and exact resuming."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ...formats.allocator import keep_freed_memory
from ...protos import caffe_pb2 as pb
from .prefetch import Prefetcher
from .source import Source

log = logging.getLogger(__name__)

BatchT = TypeVar("BatchT")
EntryT = TypeVar("EntryT")


class Position(NamedTuple):
    """The batches and records taken so far. For a database, `key` is that of the next record."""

    batches: int = 0
    records: int = 0
    key: bytes | None = None


class Stream(Source, Generic[BatchT]):
    block: ClassVar[str]  # the settings that hold `source` and `batch_size`
    fingerprint: bytes  # of the source; `open` sets it

    def open(self) -> None:
        """Check the settings and the source, and create `inputs`."""
        raise NotImplementedError

    def read(self, position: Position) -> tuple[BatchT, bytes | None]:
        """Return the batch at `position` and the next key. The prefetch thread calls this too."""
        raise NotImplementedError

    def stage(self, batch: BatchT) -> None:
        """Write a batch into `inputs`."""
        raise NotImplementedError

    def is_in_memory(self, taken: int) -> bool:
        """Return whether the batch after `taken` records needs only copying, and so no thread."""
        return False

    def name_record(self, taken: int, number: int) -> str:
        """Name record `number` of the batch that follows `taken` records, for an error."""
        return f"{self.source}, record {taken + number} in the order of reading"

    def name_past_record(self, later_batches: int, number: int) -> str:
        """Name a record of the batch that was loaded before the last `later_batches`."""
        self._reader.wait()
        shard = self.context.shard
        batches_back = (later_batches + 1) * shard.count - shard.rank
        taken = self._reader.position.records - batches_back * self.batch_size
        if taken < 0:  # Python has filled the blobs itself.
            return f"item {number} of the batch"
        return self.name_record(taken, number)

    def setup(self, shapes: object) -> None:
        param = getattr(self.spec, self.block)
        self.source: str = param.source
        self.batch_size: int = param.batch_size
        for name in ("source", "batch_size"):
            if not getattr(param, name):
                raise self.error(f"set {name} in {self.block}.", self.block)
        self._orders: dict[tuple[int, int], NDArray[np.uint32]] = {}
        self.open()
        keep_freed_memory(4 * sum(blob.size for blob in self.inputs))
        self._reader = Prefetcher(self._read_on, Position())
        self.context.record_namers.update(dict.fromkeys(self.spec.top, self.name_past_record))

    def load(self) -> None:
        self.stage(self._reader.take())
        taken = self._reader.position.records + self.context.shard.rank * self.batch_size
        if not self.is_in_memory(taken):
            self._reader.start_next()

    def progress(self) -> pb.SourceProgress:
        position = self._reader.position
        return pb.SourceProgress(
            layer=self.name,
            fingerprint=self.fingerprint,
            key=position.key,
            batches=position.batches,
            records=position.records,
        )

    def seek(self, progress: pb.SourceProgress) -> None:
        if progress.fingerprint == self.fingerprint:
            self._reader.seek(Position(progress.batches, progress.records, progress.key or None))
        else:
            log.info("%s has changed, so it is read from its first record", self.source)
            self._reader.seek(Position(progress.batches))

    def generator(self, *spawn_key: int) -> np.random.Generator:
        """Return a generator that depends only on the seed, this layer and `spawn_key`."""
        seeds = np.random.SeedSequence(
            [self.context.session.seed, self.rng_stream], spawn_key=spawn_key
        )
        return np.random.default_rng(seeds)

    def record_numbers(self, taken: int, total: int, is_shuffled: bool) -> list[int]:
        """Return the indices, among `total` records, of the batch after the first `taken`."""
        numbers: list[int] = self.record_array(taken, total, is_shuffled).tolist()
        return numbers

    def record_array(self, taken: int, total: int, is_shuffled: bool) -> NDArray[np.integer[Any]]:
        """Return `record_numbers` as an array."""
        parts: list[NDArray[np.integer[Any]]] = []
        end = taken + self.batch_size
        while taken < end:
            epoch, start = divmod(taken, total)
            stop = min(start + end - taken, total)
            parts.append(
                self._order(epoch, total)[start:stop] if is_shuffled else np.arange(start, stop)
            )
            taken += stop - start
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def listed_batch(self, entries: Sequence[EntryT], taken: int) -> list[EntryT]:
        """Return the batch that follows `taken` entries of a list, by rand_skip and shuffle."""
        param = getattr(self.spec, self.block)
        skip = param.rand_skip and int(self.generator().integers(param.rand_skip))
        return [entries[n] for n in self.record_numbers(skip + taken, len(entries), param.shuffle)]

    def size_setting(self, block: str, stem: str) -> tuple[int, int]:
        """Return a pair such as new_height and new_width, of which both or neither must be set."""
        param, names = getattr(self.spec, block), (f"{stem}_height", f"{stem}_width")
        height, width = self.checked_shape([getattr(param, name) for name in names])
        if bool(height) != bool(width):
            raise self.error(f"give both {names[0]} and {names[1]}, or neither.", block)
        return height, width

    @contextlib.contextmanager
    def blaming_source(self, line: int | None = None) -> Iterator[None]:
        """Prefix a file's errors with the layer's location, and the `line` of the source."""
        try:
            yield
        except CupressoError as error:
            place = "" if line is None else f"{self.source}:{line}: "
            raise self.error(f"{place}{error}", self.block, "source") from error

    def _order(self, epoch: int, total: int) -> NDArray[np.uint32]:
        spawn_key = self.context.session.seed, epoch  # A resume brings its own seed.
        if (order := self._orders.get(spawn_key)) is None:
            order = np.arange(total, dtype=np.uint32)
            self.generator(epoch).shuffle(order)
            self._orders = {spawn_key: order}
        return order

    def _read_on(self, position: Position) -> tuple[BatchT, Position]:
        shard, batches, records = self.context.shard, position.batches, position.records
        batch, key = self.read(
            Position(shard.number(batches), records + shard.rank * self.batch_size, position.key)
        )
        return batch, Position(batches + 1, records + shard.count * self.batch_size, key)
