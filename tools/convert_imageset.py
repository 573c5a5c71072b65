"""convert_imageset: a list of image files and labels to a database."""

import logging
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from ..engine.log import progress_bar
from ..errors import CupressoError
from ..formats.databases.database import write_database
from ..formats.databases.datum import encode_labels
from ..formats.databases.store import Record
from ..formats.datasets.lists import ListedImage, read_image_list, read_listed
from ..formats.decoders import decode_all
from ..formats.images import ENCODINGS, Channels, decode_image, encode_image, resize
from ..protos import caffe_pb2 as pb
from .conversion import backend_named
from .entry import run_tool
from .flags import flag, parse_flags

logger = logging.getLogger(__name__)

_USAGE = "Usage: convert_imageset [FLAGS] ROOT_FOLDER/ LIST_FILE OUTPUT_DB"
_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class _Flags:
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


@dataclass(frozen=True)
class _Converted:
    datum: bytes
    shape: tuple[int, ...]


def main() -> int:
    return run_tool(_run)


def _run(argv: list[str]) -> None:
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    if len(paths) != 3:
        raise CupressoError(f"Expected 3 arguments, got {len(paths)}. {_USAGE}")
    root, list_path, target = paths
    backend = backend_named(flags.backend)
    _check_flags(flags)
    images = read_image_list(list_path)
    logger.info("A total of %d images.", len(images))
    if flags.shuffle:
        logger.info("Shuffling data")
        random.Random(flags.seed).shuffle(images)
    written = write_database(target, _records(images, root, list_path, flags), backend)
    logger.info("Processed %d files.", written)
    if written < len(images):
        logger.warning("Left out %d of %d images.", len(images) - written, len(images))


def _check_flags(flags: _Flags) -> None:
    if flags.encoding and flags.encoding not in ENCODINGS:
        known = ", ".join(ENCODINGS)
        raise CupressoError(f'--encode_type is "{flags.encode_type}", but takes one of {known}.')
    if not flags.resizes and (flags.resize_height or flags.resize_width):
        logger.warning("Nothing is resized without both --resize_height and --resize_width.")
    if flags.gray and (flags.encoded or flags.encoding) and not flags.resizes:
        logger.warning(
            "A file that needs no new size or format is stored as it is, even in colour. "
            "Set force_gray in the Data layer's transform_param."
        )


def _records(
    images: list[ListedImage], root: str, list_path: str, flags: _Flags
) -> Iterator[Record]:
    first_shape = None
    with progress_bar(len(images), unit=" images") as bar:
        for number, (image, result) in enumerate(_results(images, root, flags)):
            bar.update(1)
            place = f"{list_path}:{image.line}"
            if isinstance(result, CupressoError):
                if not flags.skip_unreadable:
                    raise CupressoError(
                        f"{place}: {result} Mend the list, or give --skip_unreadable."
                    )
                logger.warning("%s: %s", place, result)
                continue
            first_shape = first_shape or result.shape
            if flags.check_size and result.shape != first_shape:
                raise CupressoError(
                    f"{place}: {image.name} has shape {result.shape}, but the first image has "
                    f"{first_shape}. Give --resize_height and --resize_width."
                )
            yield b"%08d_%s" % (number, os.fsencode(image.name)), result.datum
            if (number + 1) % 1000 == 0 and number + 1 < len(images):
                logger.info("Processed %d files.", number + 1)
    if first_shape is None:
        raise CupressoError(f"{list_path}: none of its images can be read.")


def _results(
    images: list[ListedImage], root: str, flags: _Flags
) -> Iterator[tuple[ListedImage, _Converted | CupressoError]]:
    def attempt(image: ListedImage) -> _Converted | CupressoError:
        try:
            return _convert(image, root, flags)
        except CupressoError as error:
            return error

    # A missing file is found in a moment, and should not wait for hours of work before it.
    for image in () if flags.skip_unreadable else images:
        if not os.path.exists(root + image.name):
            yield image, attempt(image)
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        group = images[start : start + _IMAGES_AT_ONCE]
        yield from zip(group, decode_all(attempt, group), strict=True)


def _convert(image: ListedImage, root: str, flags: _Flags) -> _Converted:
    content = read_listed(root, image.name)
    pixels = decode_image(content, Channels.GRAY if flags.gray else Channels.COLOR, image.name)
    if flags.resizes:
        pixels = resize(pixels, flags.resize_height, flags.resize_width)
    datum, labels = pb.Datum(encoded=flags.encoded or bool(flags.encoding)), b""
    if isinstance(image.label, int):
        datum.label = image.label
    else:
        labels = encode_labels(image.label)
    extension = PurePath(image.name).suffix.lower().removeprefix(".")
    encoding = flags.encoding or extension
    if not datum.encoded:
        datum.channels, datum.height, datum.width = pixels.shape
        datum.data = pixels.tobytes()
    elif not flags.resizes and (encoding == extension or (encoding, extension) == ("jpg", "jpeg")):
        datum.data = content
    elif encoding in ENCODINGS:
        datum.data = encode_image(pixels, encoding)
    else:
        raise CupressoError(f"{image.name}: its ending names no format. Give --encode_type.")
    return _Converted(datum.SerializeToString() + labels, pixels.shape)
