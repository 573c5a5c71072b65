"""What convert_imageset and convert_annoset share: a list of image files to a database."""

import logging
import os
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Generic, TypeVar

from ..engine.log import progress_bar
from ..errors import CupressoError
from ..formats.allocator import keep_freed_memory
from ..formats.databases.database import write_database
from ..formats.databases.store import Record
from ..formats.datasets.lists import ListedImage
from ..formats.datasets.pair_lists import ListedPair
from ..formats.decoders import decode_all
from ..formats.images import ENCODINGS, Channels, Pixels, encode_image
from ..protos import caffe_pb2 as pb
from .conversion import backend_named
from .flags import flag

logger = logging.getLogger(__name__)

EntryT = TypeVar("EntryT", bound=ListedImage | ListedPair)

_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class ImageFlags:
    backend: str = flag("lmdb", "The kind of database to write: lmdb or leveldb.")
    gray: bool = flag(False, "Store one channel, not three.")
    resize_height: int = flag(0, "With resize_width, the size of every stored image.")
    resize_width: int = flag(0, "With resize_height, the size of every stored image.")
    check_size: bool = flag(False, "Fail unless all images have one shape.")
    encoded: bool = flag(False, "Store image files, not their pixels.")
    encode_type: str = flag("", "The format of those files, such as png or jpg. Implies encoded.")
    shuffle: bool = flag(False, "Store the images in a random order.")
    seed: int | None = flag(None, "Makes that order the same each time.")
    skip_unreadable: bool = flag(False, "Leave out an image that cannot be read, with a warning.")

    @property
    def resizes(self) -> bool:
        return self.resize_height > 0 and self.resize_width > 0

    @property
    def encoding(self) -> str:
        return self.encode_type.lower().removeprefix(".")

    @property
    def channels(self) -> Channels:
        return Channels.GRAY if self.gray else Channels.COLOR

    def check(self) -> None:
        backend_named(self.backend)
        if self.encoding and self.encoding not in ENCODINGS:
            known = ", ".join(ENCODINGS)
            raise CupressoError(f'--encode_type is "{self.encode_type}", but takes one of {known}.')
        if not self.resizes and (self.resize_height or self.resize_width):
            logger.warning("Nothing is resized without both --resize_height and --resize_width.")
        if self.gray and (self.encoded or self.encoding) and not self.resizes:
            logger.warning(
                "A file that needs no new size or format is stored as it is, even in colour. "
                "Set force_gray in the Data layer's transform_param."
            )


@dataclass(frozen=True)
class Converted:
    record: bytes
    shape: tuple[int, ...]


def image_datum(name: str, pixels: Pixels, content: bytes | None, flags: ImageFlags) -> pb.Datum:
    """Return a Datum. `content` is that of the file `name`, or None if `pixels` have changed."""
    datum = pb.Datum(encoded=flags.encoded or bool(flags.encoding))
    extension = PurePath(name).suffix.lower().removeprefix(".")
    encoding = flags.encoding or extension
    if not datum.encoded:
        datum.channels, datum.height, datum.width = pixels.shape
        datum.data = pixels.tobytes()
    elif content and (encoding == extension or (encoding, extension) == ("jpg", "jpeg")):
        datum.data = content
    elif encoding in ENCODINGS:
        datum.data = encode_image(pixels, encoding)
    else:
        raise CupressoError(f"{name}: its ending names no format. Give --encode_type.")
    return datum


@dataclass(frozen=True)
class ListConversion(Generic[EntryT]):
    """Writes a database, calling `convert` on several threads for the record of each entry."""

    root: str
    list_path: str
    flags: ImageFlags
    convert: Callable[[EntryT], Converted]

    def write(self, entries: Sequence[EntryT], target: str) -> None:
        logger.info("A total of %d images.", len(entries))
        keep_freed_memory()
        entries = list(entries)
        if self.flags.shuffle:
            logger.info("Shuffling data")
            random.Random(self.flags.seed).shuffle(entries)
        written = write_database(target, self._records(entries), backend_named(self.flags.backend))
        logger.info("Processed %d files.", written)
        if written < len(entries):
            logger.warning("Left out %d of %d images.", len(entries) - written, len(entries))

    def _records(self, entries: Sequence[EntryT]) -> Iterator[Record]:
        first_shape = None
        with progress_bar(len(entries), unit=" images") as bar:
            for number, (entry, result) in enumerate(self._results(entries)):
                bar.update(1)
                place = f"{self.list_path}:{entry.line}"
                if isinstance(result, CupressoError):
                    if not self.flags.skip_unreadable:
                        raise CupressoError(
                            f"{place}: {result} Mend the list, or give --skip_unreadable."
                        )
                    logger.warning("%s: %s", place, result)
                    continue
                first_shape = first_shape or result.shape
                if self.flags.check_size and result.shape != first_shape:
                    raise CupressoError(
                        f"{place}: {entry.name} has shape {result.shape}, but the first image has "
                        f"{first_shape}. Give --resize_height and --resize_width."
                    )
                yield b"%08d_%s" % (number, os.fsencode(entry.name)), result.record
                if (number + 1) % 1000 == 0 and number + 1 < len(entries):
                    logger.info("Processed %d files.", number + 1)
        if first_shape is None:
            raise CupressoError(f"{self.list_path}: none of its images can be read.")

    def _results(
        self, entries: Sequence[EntryT]
    ) -> Iterator[tuple[EntryT, Converted | CupressoError]]:
        if not self.flags.skip_unreadable:
            # A missing file is found in a moment, and should not wait for hours of work before it.
            for entry in entries:
                if not os.path.exists(self.root + entry.name):
                    yield entry, self._attempt(entry)
        for start in range(0, len(entries), _IMAGES_AT_ONCE):
            group = entries[start : start + _IMAGES_AT_ONCE]
            yield from zip(group, decode_all(self._attempt, group), strict=True)

    def _attempt(self, entry: EntryT) -> Converted | CupressoError:
        try:
            return self.convert(entry)
        except CupressoError as error:
            return error
