"""convert_mnist_data: MNIST's IDX files to a database."""

import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import CupressoError
from ..formats.datasets.idx import read_mnist
from .conversion import backend_named, write_images
from .entry import run_tool
from .flags import flag, parse_flags

logger = logging.getLogger(__name__)

_USAGE = "Usage: convert_mnist_data [FLAGS] IMAGE_FILE LABEL_FILE OUTPUT_DB"


@dataclass(frozen=True)
class _Flags:
    backend: str = flag("lmdb", "The kind of database to write: lmdb or leveldb.")


def main() -> int:
    return run_tool(_convert)


def read_digits(paths: list[str], usage: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the images and the labels that a converter's three arguments name."""
    if len(paths) != 3:
        raise CupressoError(f"Expected 3 arguments, got {len(paths)}. {usage}")
    images, labels = read_mnist(paths[0], paths[1])
    logger.info("A total of %d items.", len(images))
    logger.info("Rows: %d Cols: %d", *images.shape[2:])
    return images, labels


def _convert(argv: list[str]) -> None:
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    backend = backend_named(flags.backend)
    images, labels = read_digits(paths, _USAGE)
    write_images(paths[2], backend, [(images, labels)], key_digits=8)
