"""Open or create a database of either kind."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...errors import CupressoError
from ...files import StrPath, missing_path_hint
from ...protos import caffe_pb2 as pb
from ..atomic import atomic_path
from . import leveldb_store, lmdb_store
from .store import Database, Record

LMDB, LEVELDB = pb.DataParameter.LMDB, pb.DataParameter.LEVELDB

# A transaction stays in memory until it commits, and a small one stays in the processor's cache.
_TRANSACTION_BYTES = 1 << 20


def open_database(path: str, backend: int | None) -> Database:
    """Open a database. `backend` is LMDB, LEVELDB, or None to detect it from the files."""
    folder = Path(path)
    if not path:
        raise CupressoError("Expected the folder of a database, but the name is empty.")
    try:
        if not folder.exists():
            raise CupressoError(f"{path}: no such database.{missing_path_hint(path)}")
        if not folder.is_dir():
            raise CupressoError(f"{path}: this is a file. Give the folder that holds the database.")
        # An LMDB that Caffe has once tried to open as a LevelDB holds some of its files too.
        is_lmdb, is_leveldb = (folder / "data.mdb").exists(), (folder / "CURRENT").exists()
        if is_lmdb and backend != LEVELDB:
            return lmdb_store.Lmdb(path)
        if is_leveldb and backend != LMDB:
            return leveldb_store.LevelDb(path)
    except OSError as error:
        raise CupressoError(f"{path}: cannot be read: {error.strerror}.") from error
    if is_lmdb:
        raise CupressoError(f"{path}: this is an LMDB, not a LevelDB. Set backend: LMDB.")
    if is_leveldb:
        raise CupressoError(f"{path}: this is a LevelDB, not an LMDB. Set backend: LEVELDB.")
    raise CupressoError(
        f"{path}: this folder is not a database, as it holds no data.mdb (LMDB) "
        "and no CURRENT (LevelDB)."
    )


@contextlib.contextmanager
def new_database(path: StrPath, backend: int) -> Iterator[Callable[[bytes, bytes], None]]:
    """Yield `put(key, value)`, for keys in any order. The database is created atomically."""
    if os.path.lexists(path):
        raise CupressoError(f"{path}: already exists. Remove it, or choose another name.")
    pending: list[Record] = []
    size = 0

    def put(key: bytes, value: bytes) -> None:
        nonlocal size
        pending.append((key, value))
        size += len(key) + len(value) + 128  # About what Python spends on a record.
        if size >= _TRANSACTION_BYTES:
            commit(pending)
            pending.clear()
            size = 0

    creating = lmdb_store.creating if backend == LMDB else leveldb_store.creating
    with atomic_path(path) as temporary:
        temporary.mkdir()
        with creating(temporary, path) as commit:
            yield put
            commit(pending)


def write_database(path: StrPath, records: Iterable[Record], backend: int = LMDB) -> int:
    """Build a new database, and return how many records it was given."""
    count = 0
    with new_database(path, backend) as put:
        for key, value in records:
            put(key, value)
            count += 1
    return count
