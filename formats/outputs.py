"""Lets a command replace only its own earlier output, which it recognises by the content."""

import os
from collections.abc import Callable

from ..errors import CupressoError
from ..files import StrPath, read_head

Recogniser = Callable[[StrPath], object]


def refuse_foreign_file(path: StrPath, kind: str, is_own: Recogniser) -> None:
    """Raise an error if `path` is a file that `is_own` does not accept or cannot read.

    `kind` describes the accepted files. An empty file, such as mktemp makes, is always accepted.
    """
    if not os.path.isfile(path) or not os.path.getsize(path):
        return
    try:
        if is_own(path):
            return
    except CupressoError:
        pass
    raise CupressoError(
        f"{path} already exists and is not {kind}, so it is not replaced. "
        "Move it away, or write to another place."
    )


def has_in_head(*marks: bytes) -> Recogniser:
    """Return a recogniser of files whose first kilobyte holds all of `marks`."""
    return lambda path: all(mark in read_head(path, 1024) for mark in marks)
