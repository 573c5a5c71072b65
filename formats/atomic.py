"""Atomic writes of files and folders, so that no reader sees a partial result."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..errors import CupressoError
from ..files import StrPath


@contextlib.contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a path to write at. What the block creates there then replaces `path`.

    A symbolic link stays, and its target is replaced. A pipe or a device is yielded itself.
    """
    target = Path(os.path.realpath(path))
    try:
        # A link in /proc can lead to a file that has no name, and so cannot be replaced.
        if os.path.exists(path) and not (target.is_file() or target.is_dir()):
            yield Path(path)
        else:
            with _replacing(target) as temporary:
                yield temporary
    except OSError as error:
        reason = error.strerror or str(error)
        if not os.path.isdir(target.parent):
            reason = f"there is no folder {(target if os.path.islink(path) else Path(path)).parent}"
        raise CupressoError(f"{path}: cannot be written: {reason}.") from error


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    # The name is hidden and ends in .tmp, so a glob for snapshots never finds a leftover.
    temporary = target.parent / f".{target.name[:48]}.{os.urandom(4).hex()}.tmp"
    try:
        if target.is_file():
            temporary.touch(0o600)  # A private file's new contents are never open to others.
        yield temporary
        for written in (*temporary.glob("*"), temporary):
            _flush(written)
        copy_permissions(target, temporary)
        os.replace(temporary, target)
        _flush(target.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        with contextlib.suppress(OSError):
            temporary.unlink()


def copy_permissions(old: StrPath, new: StrPath) -> None:
    """Give `new` the group, owner and mode of `old`, if that exists and as far as we may."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            status = os.stat(old)
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copymode(old, new)


def write_file(path: StrPath, content: bytes | memoryview) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def _flush(path: Path) -> None:
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    # Windows and some network file systems cannot flush a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
