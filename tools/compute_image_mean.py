"""compute_image_mean: the mean of a database's images, for transform_param.mean_file."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..engine.log import progress_bar
from ..errors import CupressoError
from ..formats.databases.database import open_database
from ..formats.databases.datum import decode_datum
from ..formats.databases.datum_framing import Images, decode_uniform
from ..formats.databases.store import Database, record_name
from ..formats.models.blobs import read_mean, write_mean
from ..formats.outputs import refuse_foreign_file
from .conversion import backend_named
from .entry import run_tool
from .flags import flag, parse_flags

logger = logging.getLogger(__name__)

_USAGE = "Usage: compute_image_mean [FLAGS] INPUT_DB [OUTPUT_FILE]"
# A read stays in the processor's cache, and the sum of its bytes fits into 16 bits.
_BYTES_PER_READ, _MAX_RECORDS_PER_READ = 1 << 20, 256


@dataclass(frozen=True)
class _Flags:
    backend: str | None = flag(None, "lmdb or leveldb. If not given, the files tell.")


def main() -> int:
    return run_tool(_compute)


def _compute(argv: list[str]) -> None:
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    if len(paths) not in (1, 2):
        raise CupressoError(f"Expected 1 or 2 arguments, got {len(paths)}. {_USAGE}")
    backend = None if flags.backend is None else backend_named(flags.backend)
    if len(paths) == 2:
        refuse_foreign_file(paths[1], "a mean file", lambda path: read_mean(path).size)
    with closing(open_database(paths[0], backend)) as database:
        mean = _mean(database, paths[0])
        logger.info("Processed %d files.", len(database))
    if len(paths) == 2:
        logger.info("Write to %s", paths[1])
        write_mean(paths[1], mean)
    logger.info("Number of channels: %d", len(mean))
    for channel, plane in enumerate(mean):
        logger.info("mean_value channel [%d]: %g", channel, plane.mean())


def _mean(database: Database, path: str) -> NDArray[np.float64]:
    (first,), _ = database.read(None, 1)
    count = min(1 + _BYTES_PER_READ // (1 + len(first)), _MAX_RECORDS_PER_READ)
    total, done = None, 0
    with progress_bar(len(database), unit=" images") as bar:
        for images in _batches(database, path, count):
            if total is None:
                # Caffe sums in float32, which starts to round after 65,000 bright pixels.
                total = np.zeros(images[0].shape, np.float64)
            if images[0].shape != total.shape:
                name = record_name(path, database.index(done, done + 1).keys([0])[0])
                raise CupressoError(
                    f"{name}: record {done} has shape {images[0].shape}, but the first has "
                    f"{total.shape}. Resize the images, or use mean_value in place of mean_file."
                )
            _add(images, total)
            done += len(images)
            bar.update(len(images))
    assert total is not None
    return total / done


def _add(images: Images, total: NDArray[np.float64]) -> None:
    if images[0].dtype == np.uint8 and len(images) > 1:
        total += np.add.reduce(images, dtype=np.uint16)
    else:
        for image in images:
            total += image


def _batches(database: Database, path: str, count: int) -> Iterator[Images]:
    """Yield all images in order, in batches of one shape and type."""
    key = None
    for start in range(0, len(database), count):
        raws, following = database.read(key, min(count, len(database) - start))
        if uniform := decode_uniform(raws):
            yield uniform[0]
        else:
            for number, raw in enumerate(raws):
                try:
                    yield [decode_datum(raw)[0]]
                except CupressoError as error:
                    name = record_name(path, database.read(key, number)[1])
                    raise CupressoError(f"{name}: {error}") from error
        key = following
