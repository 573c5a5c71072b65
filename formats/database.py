"""Databases of records in key order. lmdb is imported at first use, to keep start-up quick."""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import CupressoError
from ..protos import caffe_pb2 as pb
from ..protos.files import StrPath, missing_path_hint
from .atomic import atomic_path

if TYPE_CHECKING:
    import lmdb

Record = tuple[bytes, bytes]

# A transaction holds its pages in memory until it commits.
_TRANSACTION_BYTES = 8 << 20


@dataclass
class _Mapping:
    environment: lmdb.Environment
    users: int = 0


# py-lmdb refuses to open a database twice in a process, yet train and test nets often share one.
# The lock is re-entrant because the garbage collector may close a Database at any moment.
_mappings: dict[tuple[int, int], _Mapping] = {}
_mappings_lock = threading.RLock()


class Database:
    """A non-empty LMDB, open for reading. It keeps no position, so any thread may read it."""

    def __init__(self, path: str) -> None:
        import lmdb

        self._path = path
        status = os.stat(os.path.join(path, "data.mdb"))
        identity = (status.st_dev, status.st_ino)
        with _mappings_lock:
            mapping = _mappings.get(identity) or _Mapping(_map(path, status.st_size))
            mapping.users += 1
            _mappings[identity] = mapping
        self._environment = mapping.environment
        self._release = weakref.finalize(self, _release, identity)
        # A read-ahead thread may still be reading while the interpreter exits.
        self._release.atexit = False
        self._count = int(self._environment.stat()["entries"])
        try:
            self.fingerprint = self._digest()
        except lmdb.Error as error:
            self.close()
            raise _damaged(path, error) from error

    def __len__(self) -> int:
        return self._count

    def read(self, start: bytes | None, count: int) -> tuple[list[bytes], bytes]:
        """`count` values from the key `start` on, wrapping around, and the key after them."""
        import lmdb

        values: list[bytes] = []
        try:
            with self._environment.begin() as transaction:
                cursor = transaction.cursor()
                placed = bool(start and cursor.set_range(start))
                while True:
                    if not placed and not cursor.first():
                        raise _empty(self._path)
                    if len(values) == count:
                        return values, bytes(cursor.key())
                    following = cursor.iternext(keys=False, values=True)
                    values += itertools.islice(following, count - len(values))
                    placed = len(values) == count and cursor.next()
        except lmdb.Error as error:
            raise _damaged(self._path, error) from error

    def close(self) -> None:
        self._release()

    def _digest(self) -> bytes:
        digest = hashlib.blake2b(str(self._count).encode(), digest_size=16)
        with self._environment.begin() as transaction:
            cursor = transaction.cursor()
            for move in (cursor.first, cursor.last):
                move()
                digest.update(cursor.key())
                digest.update(cursor.value())
        return digest.digest()


def open_database(path: str, backend: int | None) -> Database:
    """`backend` is a DataParameter.DB value, or None to read the kind off the files."""
    folder = Path(path)
    if not path:
        raise CupressoError("Expected the folder of a database, but the name is empty.")
    try:
        if not folder.exists():
            raise CupressoError(f"{path}: no such database.{missing_path_hint(path)}")
        if not folder.is_dir():
            raise CupressoError(f"{path}: this is a file. Give the folder that holds data.mdb.")
        if (folder / "data.mdb").exists():
            if backend == pb.DataParameter.LEVELDB:
                raise CupressoError(f"{path}: this is an LMDB, not a LevelDB. Set backend: LMDB.")
            return Database(path)
        if (folder / "CURRENT").exists():
            raise CupressoError(f"{path}: LevelDB is not supported. Convert the data to LMDB.")
    except OSError as error:
        raise CupressoError(f"{path}: cannot be read: {error.strerror}.") from error
    raise CupressoError(f"{path}: this folder is not a database, as it holds no data.mdb.")


def write_database(path: StrPath, records: Iterable[Record]) -> int:
    """Build a new LMDB from (key, value) pairs in any order, and return how many it holds."""
    import lmdb

    if os.path.lexists(path):
        raise CupressoError(f"{path}: already exists. Remove it, or choose another name.")
    with atomic_path(path) as temporary:
        temporary.mkdir()
        try:
            # Nobody else knows this name, and atomic_path flushes, so neither locks nor syncs.
            with lmdb.open(str(temporary), lock=False, sync=False, mode=0o666) as environment:
                for batch in _transactions(records):
                    _commit(environment, batch)
                return int(environment.stat()["entries"])
        except lmdb.Error as error:
            raise CupressoError(f"{path}: cannot be written: {error}.") from error


def _map(path: str, file_size: int) -> lmdb.Environment:
    import lmdb

    if file_size == 0:
        raise _empty(path)
    try:
        # With locks, LMDB would create or change lock.mdb even for a reader.
        environment = lmdb.open(path, readonly=True, lock=False, create=False)
    except lmdb.Error as error:
        raise _damaged(path, error) from error
    statistics = environment.stat()
    # Touching a mapped page past the end of the file would kill the process with SIGBUS.
    needed = (environment.info()["last_pgno"] + 1) * statistics["psize"]
    if file_size >= needed and statistics["entries"] > 0:
        return environment
    environment.close()
    if file_size >= needed:
        raise _empty(path)
    raise CupressoError(
        f"{path}: data.mdb is truncated: it has {file_size} of {needed} bytes. "
        "Copy or create the database again."
    )


def _release(identity: tuple[int, int]) -> None:
    with _mappings_lock:
        _mappings[identity].users -= 1
        if _mappings[identity].users == 0:
            _mappings.pop(identity).environment.close()


def _transactions(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for key, value in records:
        batch.append((key, value))
        size += len(key) + len(value) + 128  # About what Python spends on a record.
        if size >= _TRANSACTION_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _commit(environment: lmdb.Environment, batch: list[Record]) -> None:
    import lmdb

    while True:
        try:
            with environment.begin(write=True) as transaction:
                for key, value in batch:
                    # Appending fills each page, but is refused for a key that is out of order.
                    if not transaction.put(key, value, append=True):
                        transaction.put(key, value)
            return
        except lmdb.MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])


def _empty(path: str) -> CupressoError:
    return CupressoError(f"{path}: the database holds no records. Create it again.")


def _damaged(path: str, error: Exception) -> CupressoError:
    reason = str(error).removeprefix(f"{path}: ")
    return CupressoError(f"{path}: cannot be read as an LMDB ({reason}).")
