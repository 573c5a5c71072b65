"""LMDB. Its module is imported at first use, to keep start-up quick."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import CupressoError
from ..protos.files import StrPath
from .key_index import KeyIndex
from .store import Commit, Database, Record, all_found, empty

if TYPE_CHECKING:
    import lmdb


@dataclass
class _Mapping:
    environment: lmdb.Environment
    users: int = 0


# py-lmdb refuses to open a database twice in a process, yet train and test nets often share one.
# The lock is re-entrant because the garbage collector may close a Database at any moment.
_mappings: dict[tuple[int, int], _Mapping] = {}
_mappings_lock = threading.RLock()


class Lmdb(Database):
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
        values: list[bytes] = []
        with self._reading() as transaction:
            cursor = transaction.cursor()
            placed = bool(start and cursor.set_range(start))
            while True:
                if not placed and not cursor.first():
                    raise empty(self._path)
                if len(values) == count:
                    return values, bytes(cursor.key())
                following = cursor.iternext(keys=False, values=True)
                values += itertools.islice(following, count - len(values))
                placed = len(values) == count and cursor.next()

    def index(self, start: int, stop: int | None) -> KeyIndex:
        with self._reading() as transaction:
            keys = transaction.cursor().iternext(keys=True, values=False)
            return KeyIndex(itertools.islice(keys, start, stop))

    def fetch(self, keys: Sequence[bytes]) -> list[bytes]:
        with self._reading() as transaction:
            return all_found(list(map(transaction.get, keys)), self._path)

    def close(self) -> None:
        self._release()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        import lmdb

        try:
            with self._environment.begin() as transaction:
                yield transaction
        except lmdb.Error as error:
            raise _damaged(self._path, error) from error

    def _digest(self) -> bytes:
        digest = hashlib.blake2b(str(self._count).encode(), digest_size=16)
        with self._environment.begin() as transaction:
            cursor = transaction.cursor()
            for move in (cursor.first, cursor.last):
                move()
                digest.update(cursor.key())
                digest.update(cursor.value())
        return digest.digest()


@contextlib.contextmanager
def creating(folder: Path, name: StrPath) -> Iterator[Commit]:
    """`name` is what errors call the database."""
    import lmdb

    try:
        # Nobody else knows this folder, and the caller flushes it, so neither locks nor syncs.
        with lmdb.open(str(folder), lock=False, sync=False, mode=0o666) as environment:
            yield partial(_commit, environment)
    except lmdb.Error as error:
        raise CupressoError(f"{name}: cannot be written: {error}.") from error


def _map(path: str, file_size: int) -> lmdb.Environment:
    import lmdb

    if file_size == 0:
        raise empty(path)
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
        raise empty(path)
    raise CupressoError(
        f"{path}: data.mdb is truncated: it has {file_size} of {needed} bytes. "
        "Copy or create the database again."
    )


def _release(identity: tuple[int, int]) -> None:
    with _mappings_lock:
        _mappings[identity].users -= 1
        if _mappings[identity].users == 0:
            _mappings.pop(identity).environment.close()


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


def _damaged(path: str, error: Exception) -> CupressoError:
    reason = str(error).removeprefix(f"{path}: ")
    return CupressoError(f"{path}: cannot be read as an LMDB ({reason}).")
