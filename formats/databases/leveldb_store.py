"""LevelDB, through plyvel, which is an extra.

LevelDB cannot open a database just to read it: it takes a lock that shuts out every other reader,
and rewrites files. So a reader opens a scratch folder of links to the files instead.
"""

import contextlib
import ctypes
import hashlib
import itertools
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import CupressoError
from ...extras import import_optional
from ...files import StrPath
from ..stamps import changed, stamp_of
from .key_index import KeyIndex
from .store import Commit, Database, Record, empty, record_name

# Windows cannot remove a reader's links while another reader has the same files open.
_unused_folders: set[str] = set()


class LevelDb(Database):
    def __init__(self, path: str) -> None:
        self._plyvel = import_plyvel(path)
        self._path, self._folder = path, Path(path).resolve()
        self._folder_stamp = stamp_of(self._folder)
        self._stamps = {file: stamp_of(file) for file in self._folder.iterdir()}
        # On Windows, the links must be on the database's own drive.
        is_same_drive = Path(tempfile.gettempdir()).drive.lower() == self._folder.drive.lower()
        parent = None if is_same_drive else self._folder.parent
        self._scratch = tempfile.mkdtemp(prefix="cupresso-leveldb-", dir=parent)
        self._handles: dict[int, Any] = {}
        self._release = weakref.finalize(self, _release, self._handles, self._scratch, os.getpid())
        digest = hashlib.blake2b(digest_size=16)
        for reverse in (False, True):
            with self._records(reverse=reverse) as records:
                if (record := next(records, None)) is None:
                    raise empty(path)
                digest.update(b"".join(record))
        self.fingerprint = digest.digest()

    def __len__(self) -> int:
        return self._count

    def read(self, start: bytes | None, count: int) -> tuple[list[bytes], bytes]:
        found: list[Record] = []
        while len(found) <= count:
            with self._records(near=start) as records:
                if start:
                    records.seek(start)
                more = list(itertools.islice(records, count + 1 - len(found)))
            if not more and not start:
                raise empty(self._path)
            found += more
            start = None
        return [value for _, value in found[:count]], found[count][0]

    def index(self, start: int, stop: int | None) -> KeyIndex:
        with self._records(include_value=False) as keys:
            return KeyIndex(itertools.islice(keys, start, stop), self.fetch)

    def fetch(self, keys: Sequence[bytes]) -> list[bytes]:
        with self._reading() as handle:
            return [self._value(handle, key) for key in keys]

    def close(self) -> None:
        self._release()

    def _value(self, handle: Any, key: bytes) -> bytes:
        try:
            value: bytes | None = handle.get(key, verify_checksums=True)
        except self._plyvel.Error as error:
            raise self._damaged(record_name(self._path, key), error) from error
        if value is None:
            raise CupressoError(
                f"{record_name(self._path, key)}: the record is missing. "
                "The database is damaged, or has changed."
            )
        return value

    @cached_property
    def _count(self) -> int:
        """Count the records by reading them all, since LevelDB stores no count."""
        with self._records(include_value=False) as keys:
            return sum(1 for _ in keys)

    @contextlib.contextmanager
    def _records(self, near: bytes | None = None, **options: object) -> Iterator[Any]:
        with (
            self._reading(near) as handle,
            handle.iterator(verify_checksums=True, **options) as records,
        ):
            yield records
            # plyvel reports damage with the next good record, so never if it lies at the end.
            records.seek_to_start()
            next(records, None)

    @contextlib.contextmanager
    def _reading(self, near: bytes | None = None) -> Iterator[Any]:
        """Yield the handle and translate its errors. `near` is the key that messages name."""
        # LevelDB opens its tables as it needs them, and would take a new file for the old one.
        if (stamp := stamp_of(self._folder)) != self._folder_stamp:
            self._refuse_changes(".ldb", ".sst")
            self._folder_stamp = stamp
        try:
            yield self._handle()
        except self._plyvel.Error as error:
            place = f"{record_name(self._path, near)} or one after it" if near else self._path
            raise self._damaged(place, error) from error

    def _damaged(self, place: str, error: Exception) -> CupressoError:
        reason = _reason(error).replace(f"{self._scratch}{os.sep}", "")
        return CupressoError(f"{place}: cannot be read as a LevelDB ({reason}).")

    def _refuse_changes(self, *suffixes: str) -> None:
        for file, stamp in self._stamps.items():
            if file.suffix in suffixes and stamp_of(file) != stamp:
                raise changed(self._path)

    def _handle(self) -> Any:
        """Return this process's handle. After a fork, the parent's may be locked for ever."""
        if os.getpid() not in self._handles:
            self._refuse_changes(".ldb", ".sst", ".log")
            os.makedirs(self._scratch, 0o700, exist_ok=True)
            view = tempfile.mkdtemp(dir=self._scratch)
            _link_files(self._folder, Path(view))
            # Without the checks, LevelDB drops damaged records and says nothing.
            handle = self._plyvel.DB(view, paranoid_checks=True, max_open_files=100)
            # Freeing a handle closes it, which in a forked child waits for a thread that is gone.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
            self._handles[os.getpid()] = handle
        return self._handles[os.getpid()]


@contextlib.contextmanager
def creating(folder: Path, name: StrPath) -> Iterator[Commit]:
    """Create a LevelDB and yield its commit function. `name` is used in error messages."""
    plyvel = import_plyvel(name)

    def commit(records: list[Record]) -> None:
        with database.write_batch() as batch:
            for key, value in records:
                batch.put(key, value)

    try:
        # Uncompressed, because some builds of Caffe have a LevelDB without Snappy.
        opened = plyvel.DB(str(folder), create_if_missing=True, compression=None)
        with contextlib.closing(opened) as database:
            yield commit
            # Moves the last records from the log into a table, which each reader would have to do.
            database.compact_range(start=b"\0", stop=b"\0")
    except plyvel.Error as error:
        raise CupressoError(f"{name}: cannot be written: {_reason(error)}.") from error


def import_plyvel(path: StrPath) -> Any:
    # The two packages have one interface. plyvel-next has wheels for every platform, from 3.12 on.
    module = "plyvel" if sys.version_info < (3, 12) else "plyvel_next"
    return import_optional(module, "leveldb", f"{path}: LevelDB")


def _link_files(folder: Path, view: Path) -> None:
    for file in folder.iterdir():
        if file.suffix in (".ldb", ".sst"):
            # LevelDB reads tables under both endings but writes only .ldb, so never into a link.
            _link(file, (view / file.name).with_suffix(".sst"))
        elif file.suffix == ".log":
            _link(file, view / file.name)
        elif file.name == "CURRENT" or file.name.startswith("MANIFEST-"):
            shutil.copyfile(file, view / file.name)


def _link(file: Path, link: Path) -> None:
    if os.name == "nt":  # Windows allows symbolic links only to administrators.
        link.hardlink_to(file)
    else:
        link.symlink_to(file)


def _release(handles: dict[int, Any], scratch: str, owner: int) -> None:
    if os.getpid() == owner:
        if owner in handles:
            handles[owner].close()
        _unused_folders.add(scratch)
        for folder in list(_unused_folders):
            shutil.rmtree(folder, ignore_errors=True)
            if not os.path.exists(folder):
                _unused_folders.discard(folder)


def _reason(error: Exception) -> str:
    reason = error.args[0]
    return reason.decode(errors="backslashreplace") if isinstance(reason, bytes) else str(reason)
