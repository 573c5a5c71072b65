"""convert_cifar_data: CIFAR-10's binary batches to a training and a test database."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import CupressoError
from ..formats.datasets.cifar import read_cifar_batch
from .conversion import backend_named, write_images
from .entry import run_tool
from .flags import parse_flags

_USAGE = "Usage: convert_cifar_data INPUT_FOLDER OUTPUT_FOLDER lmdb|leveldb"

_BATCHES = {
    "cifar10_train": [f"data_batch_{number}.bin" for number in range(1, 6)],
    "cifar10_test": ["test_batch.bin"],
}


@dataclass(frozen=True)
class _Flags:
    pass


def main() -> int:
    return run_tool(_convert)


def _convert(argv: list[str]) -> None:
    _, arguments = parse_flags(_Flags, argv, _USAGE)
    if len(arguments) != 3:
        raise CupressoError(f"Expected 3 arguments, got {len(arguments)}. {_USAGE}")
    source, output, kind = arguments
    backend = backend_named(kind)
    # Every mistake is found before the first write, so that none leaves half of the pair behind.
    parts = {}
    for name, files in _BATCHES.items():
        if os.path.lexists(path := Path(output, f"{name}_{kind}")):
            raise CupressoError(f"{path}: already exists. Remove it, or choose another folder.")
        parts[path] = [read_cifar_batch(Path(source, file)) for file in files]
    for path, batches in parts.items():
        write_images(path, backend, batches, key_digits=5)
