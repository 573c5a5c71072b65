"""Write a file or a folder so that its name never shows half of it."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..errors import CupressoError
from ..protos.files import StrPath


@contextlib.contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield an unused name beside `path`. What the block creates there then replaces `path`."""
    target = Path(path)
    # Hidden, and with an ending of its own, so that no glob for snapshots finds one left by a kill.
    temporary = target.parent / f".{target.name[:48]}.{os.urandom(4).hex()}.tmp"
    try:
        yield temporary
        for written in (*temporary.glob("*"), temporary):
            _flush(written)
        os.replace(temporary, target)
        _flush(target.parent)
    except OSError as error:
        reason = error.strerror or str(error)
        if not os.path.isdir(target.parent):
            reason = f"there is no folder {target.parent}"
        raise CupressoError(f"{path}: cannot be written: {reason}.") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        with contextlib.suppress(OSError):
            temporary.unlink()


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
