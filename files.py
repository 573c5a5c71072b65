"""Read a user's file, or say why it cannot be read."""

import os
from pathlib import Path

from .errors import CupressoError

StrPath = str | os.PathLike[str]


def read_file(path: StrPath, limit: int) -> bytes:
    """Return the content of a file that holds at most `limit` bytes."""
    try:
        size = os.stat(path).st_size
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error
    if size <= limit:
        # A pipe reports no size, so only reading can show that it is too long.
        content = read_head(path, (size or limit) + 1)
        if len(content) <= limit:
            return content
    raise CupressoError(f"{path}: the file is larger than the limit of {limit >> 20} MiB.")


def read_head(path: StrPath, count: int) -> bytes:
    """Return the first `count` bytes of a file, or fewer if it is shorter."""
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error


def unreadable(path: StrPath, error: Exception) -> CupressoError:
    """Return the error to raise when opening `path` has failed."""
    if not os.fspath(path):
        return CupressoError("Expected a file name, but it is empty.")
    if os.path.isdir(path):
        return CupressoError(f"{path}: expected a file, but this is a folder.")
    if isinstance(error, FileNotFoundError):
        return CupressoError(f"{path}: no such file.{missing_path_hint(path)}")
    reason = error.strerror if isinstance(error, OSError) else error
    return CupressoError(f"{path}: cannot be read: {reason}.")


def missing_path_hint(path: StrPath) -> str:
    """Return a space and a sentence on why `path` is probably missing, or an empty string."""
    if "\\" in os.fspath(path) and os.sep != "\\":
        return " Write paths with forward slashes."
    if not Path(path).is_absolute():
        return f" Relative paths start from the working directory, {Path.cwd()}."
    return ""
