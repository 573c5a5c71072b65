"""What the data set converters share."""

import logging
from collections.abc import Iterable, Iterator

from ..engine.log import progress_bar
from ..errors import CupressoError
from ..formats.database import Record, write_database
from ..formats.datum import Image, encode_datum
from ..protos.files import StrPath

logger = logging.getLogger(__name__)


def require_lmdb(backend: str) -> None:
    if backend == "leveldb":
        raise CupressoError('LevelDB is not supported. Use "lmdb".')
    if backend != "lmdb":
        raise CupressoError(f'Unknown database backend "{backend}". Use "lmdb".')


def write_images(
    path: StrPath, examples: Iterable[tuple[Image, int]], count: int, key_digits: int
) -> None:
    """Build a database of `count` labelled images, each under its number."""

    def records() -> Iterator[Record]:
        for index, (image, label) in enumerate(examples):
            yield b"%0*d" % (key_digits, index), encode_datum(image, label)
            bar.update(1)

    with progress_bar(count, unit=" images") as bar:
        written = write_database(path, records())
    logger.info("Wrote %d records to %s", written, path)
