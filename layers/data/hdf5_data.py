import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.datasets.hdf5_rows import Table
from ...formats.datasets.lists import fingerprint, read_paths
from ..core.blob import Blob
from ..core.registry import register
from .stream import Position, Stream

log = logging.getLogger(__name__)

# A file is read in runs of neighbouring rows, and one load of runs is in memory at a time. Rows are
# shuffled within a load, so shuffling uses large loads. Otherwise small ones keep the pauses short.
RUN_BYTES = 256 << 10
LOAD_BYTES = 16 << 20
SHUFFLED_LOAD_BYTES = 256 << 20
# At most this much data is read for a checksum when the net is built.
CHECKSUM_BYTES = 64 << 20

Arrays = list[NDArray[Any]]


@dataclass(frozen=True)
class _Load:
    """The rows in memory. `order` gives the row for each position from `first` on."""

    seed: int
    first: int
    order: NDArray[np.intp]
    origin: tuple[Table, list[range]]
    arrays: Arrays


@register("HDF5Data")
class HDF5Data(Stream[Arrays]):
    """Rows from the HDF5 files that `source` lists. Each top is the dataset of its name.

    A top has the dataset's shape, with batch_size rows. Batches span files and wrap around.
    With shuffle, each epoch has its own order of files and of rows within each file. Files may be
    larger than memory.
    """

    block = "hdf5_data_param"
    settings = (block,)

    def open(self) -> None:
        if self.spec.HasField("transform_param"):
            message = "HDF5Data takes no transform_param. Store the values as the net needs them."
            raise self.error(message, "transform_param")
        with self.blaming_source():
            paths = read_paths(self.source, "a list of HDF5 files, one on each line")
        log.info("Number of HDF5 files: %d", len(paths))
        self._tables: list[Table] = []
        folder = os.path.dirname(self.source) if self.spec.hdf5_data_param.paths_from_file else ""
        checksum_bytes = CHECKSUM_BYTES
        for line, path in paths:
            with self.blaming_source(line):
                self._tables.append(
                    Table(os.path.join(folder, path), self.spec.top, checksum_bytes)
                )
            checksum_bytes -= self._tables[-1].size
        first, shapes = self._tables[0], self._tables[0].layout.row_shapes
        for table in self._tables:
            if table.layout.row_shapes != shapes:
                raise self.error(
                    f"rows must have the same shapes in every file, but they are "
                    f"{shapes} in {first.path} and {table.layout.row_shapes} in {table.path}."
                )
        self._rows = np.array([table.layout.rows for table in self._tables])
        if not self._rows.any():
            raise self.error(f"the files in {self.source} hold no rows.", self.block, "source")
        self.fingerprint = fingerprint(
            [(path, rows) for (_, path), rows in zip(paths, self._rows.tolist(), strict=True)]
        )
        self.inputs = [Blob(self.checked_shape((self.batch_size, *shape))) for shape in shapes]
        self._shuffles = self.spec.hdf5_data_param.shuffle
        self._load: _Load | None = None
        # As in Caffe, a lone file that fits into one load may be rewritten or removed from now on.
        self._load_with(0)

    def read(self, position: Position) -> tuple[Arrays, None]:
        start, stop = position.records, position.records + self.batch_size
        parts = []
        while start < stop:
            parts.append(self._rows_from(start, stop - start))
            start += len(parts[-1][0])
        if len(parts) == 1:
            return parts[0], None
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)], None

    def stage(self, batch: Arrays) -> None:
        for blob, values in zip(self.inputs, batch, strict=True):
            self.backend.write(blob.data, values)

    def is_in_memory(self, taken: int) -> bool:
        load = self._load
        return load is not None and 0 <= taken - load.first <= len(load.order) - self.batch_size

    def name_record(self, taken: int, number: int) -> str:
        load = self._load_with(taken + number)
        table, runs = load.origin
        rows = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        return f"{table.path}, row {rows[load.order[taken + number - load.first]]}"

    def _rows_from(self, start: int, count: int) -> Arrays:
        """Return up to `count` rows of one load from the position `start` on, perhaps as views."""
        load = self._load_with(start)
        span = slice(start - load.first, start - load.first + count)
        rows = [x.take(load.order[span], 0) if self._shuffles else x[span] for x in load.arrays]
        with np.errstate(over="ignore"):
            return [array.astype(np.float32, copy=False) for array in rows]

    def _load_with(self, position: int) -> _Load:
        load, seed = self._load, self.context.session.seed
        if load and load.seed == seed and 0 <= position - load.first < len(load.order):
            return load
        epoch, row = divmod(position, int(self._rows.sum()))
        files = self._shuffled(len(self._tables), epoch)
        ends = self._rows[files].cumsum()
        turn = int(ends.searchsorted(row, "right"))
        table, first = self._tables[files[turn]], position - row + int(ends[turn])
        first -= table.layout.rows
        for runs in self._loads_of(table, epoch, turn):
            count = sum(map(len, runs))
            if position < first + count:
                break
            first += count
        if load and load.origin == (table, runs):  # A lone small file is read only once.
            arrays = load.arrays
        else:
            self._load = load = None  # Two loads might not fit.
            with self.blaming_source():
                arrays = table.read(runs)
        order = self._shuffled(count, epoch, turn, runs[0].start)
        self._load = load = _Load(seed, first, order, (table, runs), arrays)
        return load

    def _loads_of(self, table: Table, *spawn_key: int) -> Iterator[list[range]]:
        row_bytes = max(1, table.layout.row_bytes)
        load_rows = max(1, (SHUFFLED_LOAD_BYTES if self._shuffles else LOAD_BYTES) // row_bytes)
        if table.layout.rows <= load_rows:
            yield [range(table.layout.rows)]
            return
        # Whole chunks, so that none is unpacked twice; unless they are too large to hold or mix.
        wanted = RUN_BYTES // row_bytes if self._shuffles else load_rows
        run_rows = max(1, wanted // table.layout.chunk_rows) * table.layout.chunk_rows
        most = SHUFFLED_LOAD_BYTES // row_bytes // (16 if self._shuffles else 1)
        run_rows = max(1, min(run_rows, most))
        starts = self._shuffled(-(-table.layout.rows // run_rows), *spawn_key) * run_rows
        # Loads of equal size, since a small last one would hardly be mixed.
        for group in np.array_split(starts, -(-len(starts) // max(1, load_rows // run_rows))):
            yield [range(n, min(n + run_rows, table.layout.rows)) for n in sorted(group.tolist())]

    def _shuffled(self, count: int, *spawn_key: int) -> NDArray[np.intp]:
        return self.generator(*spawn_key).permutation(count) if self._shuffles else np.arange(count)
