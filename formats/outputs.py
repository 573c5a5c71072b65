"""A command replaces only its own earlier output, which it knows by the file's content."""

import os
from collections.abc import Callable

from ..errors import CupressoError
from ..files import StrPath, read_head

Recogniser = Callable[[StrPath], object]


def refuse_foreign_file(path: StrPath, kind: str, is_own: Recogniser) -> None:
    """Raises if `path` is a file that `is_own` does not accept, or cannot read.

    `kind` says what that accepts. An empty file, as mktemp makes it, has nothing to lose.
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
    """Accepts a file whose first kilobyte holds all of `marks`."""
    return lambda path: all(mark in read_head(path, 1024) for mark in marks)
