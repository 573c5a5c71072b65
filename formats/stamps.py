"""Detects that a file has been modified since a net was built on it."""

import os
from typing import NamedTuple

from ..errors import CupressoError
from ..files import StrPath


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int


def stamp_of(file: StrPath | int) -> Stamp | None:
    """Return the stamp of a path or a descriptor, or None if there is no such file."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def changed(name: StrPath) -> CupressoError:
    return CupressoError(
        f"{name} has changed since the net was built. Build the net again to read the new data."
    )
