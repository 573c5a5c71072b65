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
from ..formats.databases.datum import Image, decode_datum
from ..formats.databases.store import Database, record_name
from ..formats.models.blobs import read_mean, write_mean
from ..formats.outputs import refuse_foreign_file
from .conversion import backend_named
from .entry import run_tool
from .flags import flag, parse_flags

logger = logging.getLogger(__name__)

_USAGE = "Usage: compute_image_mean [FLAGS] INPUT_DB [OUTPUT_FILE]"
_RECORDS_PER_READ = 64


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
    images = _images(database, path)
    # Caffe sums in float32, which starts to round after 65,000 bright pixels.
    total = next(images).astype(np.float64)
    with progress_bar(len(database), initial=1, unit=" images") as bar:
        for index, image in enumerate(images, start=1):
            if image.shape != total.shape:
                name = record_name(path, database.index(index, index + 1).keys([0])[0])
                raise CupressoError(
                    f"{name}: record {index} has shape {image.shape}, but the first has "
                    f"{total.shape}. Resize the images, or use mean_value in place of mean_file."
                )
            total += image
            bar.update(1)
    return total / len(database)


def _images(database: Database, path: str) -> Iterator[Image]:
    key = None
    for start in range(0, len(database), _RECORDS_PER_READ):
        raws, following = database.read(key, min(_RECORDS_PER_READ, len(database) - start))
        for number, raw in enumerate(raws):
            try:
                yield decode_datum(raw)[0]
            except CupressoError as error:
                name = record_name(path, database.read(key, number)[1])
                raise CupressoError(f"{name}: {error}") from error
        key = following
