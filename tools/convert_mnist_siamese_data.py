"""convert_mnist_siamese_data: random pairs of MNIST's digits to a database."""

from dataclasses import dataclass

import numpy as np

from .conversion import backend_named, write_images
from .convert_mnist_data import read_digits
from .entry import run_tool
from .flags import flag, parse_flags

_USAGE = "Usage: convert_mnist_siamese_data [FLAGS] IMAGE_FILE LABEL_FILE OUTPUT_DB"


@dataclass(frozen=True)
class _Flags:
    backend: str = flag("leveldb", "The kind of database to write: lmdb or leveldb.")


def main() -> int:
    return run_tool(_convert)


def _convert(argv: list[str]) -> None:
    """A record has a channel for each digit of its pair, and the label 1 if they are the same."""
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    backend = backend_named(flags.backend)
    images, labels = read_digits(paths, _USAGE)
    pairs = np.random.default_rng(0).integers(len(images), size=(len(images), 2))
    are_same = (labels[pairs[:, 0]] == labels[pairs[:, 1]]).astype(np.uint8)
    write_images(paths[2], backend, [(images[pairs, 0], are_same)], key_digits=8)
