"""Keeps runs that share a snapshot_prefix, at once or in turn, from harming each other's files."""

import contextlib
import logging
import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path

log = logging.getLogger(__name__)

_ASIDE = "previous"
_LOCK = ".snapshots.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other run writes a snapshot in `folder`, and keep all others waiting."""
    from filelock import FileLock  # It is slow to import.

    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FileLock(folder / _LOCK))
            held.callback(_remove, folder / _LOCK)  # Whoever waits for it then locks a new one.
        except OSError as error:  # A snapshot with no lock is better than none.
            log.warning("Cannot lock %s against other runs: %s.", folder, error.strerror)
        yield


def file_identity(path: str) -> tuple[int, int] | None:
    """Return a value that changes when the file is replaced, or None if there is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def move_aside(*paths: Path) -> None:
    """Move a pair into the first of previous/, previous/2/ and so on that has neither name.

    It keeps its names, so it can still be resumed.
    """
    first = paths[0].parent / _ASIDE
    folders = (first if number == 1 else first / str(number) for number in count(1))
    folder = next(x for x in folders if not any(os.path.lexists(x / path.name) for path in paths))
    for path in filter(Path.is_file, paths):
        folder.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # A relative link would lead nowhere from the new folder.
            (folder / path.name).symlink_to(path.resolve())
            path.unlink()
        else:
            path.replace(folder / path.name)
        log.warning("Moved %s, of another run, to %s", path, folder / path.name)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
