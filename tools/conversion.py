"""What the data set converters share."""

import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..engine.log import progress_bar
from ..errors import CupressoError
from ..files import StrPath
from ..formats.databases.database import LEVELDB, LMDB, write_database
from ..formats.databases.datum_framing import encode_uniform

logger = logging.getLogger(__name__)

LabelledImages = tuple[NDArray[np.uint8], NDArray[np.uint8]]

_IMAGES_AT_ONCE = 256


def backend_named(name: str) -> int:
    backends = {"lmdb": LMDB, "leveldb": LEVELDB}
    if name not in backends:
        raise CupressoError(f'Unknown database backend "{name}". Use "lmdb" or "leveldb".')
    return backends[name]


def write_images(
    path: StrPath, backend: int, parts: Sequence[LabelledImages], key_digits: int
) -> None:
    """Build a database of (N, C, H, W) arrays of images and their labels, each under its number."""

    def batches() -> Iterator[list[bytes]]:
        for images, labels in parts:
            for start in range(0, len(labels), _IMAGES_AT_ONCE):
                some = slice(start, start + _IMAGES_AT_ONCE)
                yield encode_uniform(images[some], labels[some].tolist())
                bar.update(len(labels[some]))

    count, key = sum(len(labels) for _, labels in parts), b"%%0%dd" % key_digits
    keys = (key % number for number in range(count))
    records = zip(keys, itertools.chain.from_iterable(batches()), strict=True)
    with progress_bar(count, unit=" images") as bar:
        written = write_database(path, records, backend)
    logger.info("Wrote %d records to %s", written, path)
