"""What the data set converters share."""

import logging
from collections.abc import Iterable, Iterator

from ..engine.log import progress_bar
from ..errors import CupressoError
from ..files import StrPath
from ..formats.databases.database import LEVELDB, LMDB, write_database
from ..formats.databases.datum import Image, encode_datum
from ..formats.databases.store import Record

logger = logging.getLogger(__name__)


def backend_named(name: str) -> int:
    backends = {"lmdb": LMDB, "leveldb": LEVELDB}
    if name not in backends:
        raise CupressoError(f'Unknown database backend "{name}". Use "lmdb" or "leveldb".')
    return backends[name]


def write_images(
    path: StrPath, backend: int, examples: Iterable[tuple[Image, int]], count: int, key_digits: int
) -> None:
    """Build a database of `count` labelled images, each under its number."""

    def records() -> Iterator[Record]:
        for index, (image, label) in enumerate(examples):
            yield b"%0*d" % (key_digits, index), encode_datum(image, label)
            bar.update(1)

    with progress_bar(count, unit=" images") as bar:
        written = write_database(path, records(), backend)
    logger.info("Wrote %d records to %s", written, path)
