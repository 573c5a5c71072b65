"""A disk cache of compiled kernels and autotuning results.

An entry is code that will run. So it is used only if no other user could have written it, and if
its checksum, which also covers its name, is right.
"""

import contextlib
import hashlib
import itertools
import logging
import os
import tempfile
from functools import cache
from pathlib import Path

log = logging.getLogger(__name__)

MAX_BYTES = 64 << 20
_WRITES_BETWEEN_TRIMS = 100
_DIGEST_SIZE = hashlib.sha256().digest_size
_SUFFIX = ".cupresso"
_writes = itertools.count()


def cache_folder() -> Path:
    if chosen := os.environ.get("CUPRESSO_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cupresso"


def read_entry(name: str) -> bytes | None:
    path = cache_folder() / f"{name}{_SUFFIX}"
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            is_private = os.name != "posix" or (
                status.st_uid == os.geteuid() and not status.st_mode & 0o022
            )
            digest, content = file.read(_DIGEST_SIZE), file.read(MAX_BYTES if is_private else 0)
    except OSError:
        return None
    if not is_private or digest != _digest(name, content):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # The least recently used entries are evicted first.
    return content


def write_entry(name: str, content: bytes) -> None:
    folder = cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=folder, delete=False) as file:
            file.write(_digest(name, content) + content)
        os.replace(file.name, folder / f"{name}{_SUFFIX}")
    except OSError as error:
        _warn_once(folder, error.strerror)
    if next(_writes) % _WRITES_BETWEEN_TRIMS == 0:
        _trim(folder)


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _trim(folder: Path) -> None:
    """Evict the oldest entries, tolerating other processes that do the same."""
    entries, total = [], 0
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


@cache
def _warn_once(folder: Path, reason: str) -> None:
    log.warning(
        "Cannot keep compiled kernels in %s (%s), so each start compiles them again. "
        "Set CUPRESSO_CACHE_DIR to a folder that you can write to.",
        folder,
        reason,
    )
