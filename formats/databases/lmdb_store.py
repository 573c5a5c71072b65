"""LMDB. py-lmdb writes it, and is imported at first use to keep start-up quick."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...errors import CupressoError
from ...files import StrPath
from ..stamps import changed, stamp_of
from .lmdb_tree import Offsets, Tree
from .store import Commit, Database, Index, Record, empty

if TYPE_CHECKING:
    import lmdb


class Lmdb(Database):
    """An LMDB reader. It takes no lock, so each read checks that nobody has written since."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = os.open(os.path.join(path, "data.mdb"), os.O_RDONLY)
        self._close_file = weakref.finalize(self, os.close, self._file)
        # A prefetch thread may still be reading while the interpreter exits.
        self._close_file.atexit = False
        self._stamp = stamp_of(self._file)
        self._tree = _map(path, self._file)
        self._meta_pages = self._tree.meta_pages()
        with self.reading() as tree:
            self._blocks = tree.blocks()
            self.fingerprint = self._digest()
        # Small values lie in the pages of their keys, which finding a block's spans has paged in.
        self._has_large_values = self._tree.meta.overflow_pages > 0
        # Most reads continue from the last one, so cache the latest block and key.
        self._latest_block: dict[int, Offsets] = {}
        self._latest_key: dict[bytes, tuple[int, int]] = {}

    def __len__(self) -> int:
        return self._tree.meta.records

    def read(self, start: bytes | None, count: int) -> tuple[list[bytes], bytes]:
        values: list[bytes] = []
        with self.reading() as tree:
            block, row = (self._latest_key.get(start) or self._find(start)) if start else (0, 0)
            while True:
                spans = self._spans(block)
                if len(wanted := spans[row : row + count - len(values)]):
                    if self._has_large_values:
                        tree.page_in(wanted)
                    values += tree.values(wanted)
                    row += len(wanted)
                if row < len(spans):
                    (key,) = tree.keys(spans[row : row + 1])
                    self._latest_key = {key: (block, row)}
                    return values, key
                block, row = (block + 1) % len(self._blocks), 0

    def index(self, start: int, stop: int | None) -> Index:
        parts, count = [], 0
        with self.reading() as tree:
            for block in self._blocks:
                parts.append(tree.spans(block))
                count += len(parts[-1])
                if stop is not None and count >= stop:
                    break
        return _Index(self, np.concatenate(parts)[start:stop].copy())

    def close(self) -> None:
        self._close_file()
        # The file is unmapped once no thread is reading it any more.
        vars(self).pop("_tree", None)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Tree]:
        """Yield the tree, and raise an error if the database has changed since it was opened."""
        try:
            if (stamp := stamp_of(self._file)) != self._stamp:
                # Opening a database for writing can touch the file and yet change no record.
                # The size comes first, since reading past the end would kill the process.
                is_cut = stamp is None or stamp.size < _size_in_use(self._tree)
                if is_cut or self._has_commits() or self._digest() != self.fingerprint:
                    raise changed(self._path)
                self._stamp = stamp
            yield self._tree
        except (ValueError, IndexError) as error:
            if not self._has_commits():
                raise _damaged(self._path, error) from error
        if self._has_commits():
            raise changed(self._path)

    def _has_commits(self) -> bool:
        return self._tree.meta_pages() != self._meta_pages

    def _spans(self, block: int) -> Offsets:
        if (spans := self._latest_block.get(block)) is None:
            spans = self._tree.spans(self._blocks[block])
            self._latest_block = {block: spans}
        return spans

    def _find(self, key: bytes) -> tuple[int, int]:
        """Return the block and the row of the first record whose key is not before `key`."""
        tree, wanted = self._tree, self._tree.sort_key(key)

        def first_key(page: int) -> bytes:
            return tree.sort_key(tree.keys(tree.spans(page)[:1])[0])

        block = max(bisect_right(self._blocks, wanted, key=first_key) - 1, 0)
        return block, bisect_left(tree.keys(self._spans(block)), wanted, key=tree.sort_key)

    def _digest(self) -> bytes:
        tree = self._tree
        digest = hashlib.blake2b(str(len(self)).encode(), digest_size=16)
        for record in (tree.spans(self._blocks[0])[:1], tree.spans(self._blocks[-1])[-1:]):
            digest.update(tree.keys(record)[0] + tree.values(record)[0])
        return digest.digest()


class _Index(Index):
    def __init__(self, database: Lmdb, spans: Offsets) -> None:
        self._database, self._spans = database, spans

    def __len__(self) -> int:
        return len(self._spans)

    def keys(self, numbers: Sequence[int]) -> list[bytes]:
        with self._database.reading() as tree:
            return tree.keys(self._spans.take(numbers, axis=0))

    def values(self, numbers: Sequence[int]) -> list[bytes]:
        with self._database.reading() as tree:
            spans = self._spans.take(numbers, axis=0)
            tree.page_in(spans)
            return tree.values(spans)


@contextlib.contextmanager
def creating(folder: Path, name: StrPath) -> Iterator[Commit]:
    """Create an LMDB and yield its commit function. `name` is used in error messages."""
    import lmdb

    try:
        # The folder is private and the caller flushes it, so locking and syncing are off.
        with lmdb.open(str(folder), lock=False, sync=False, mode=0o666) as environment:
            yield partial(_commit, environment)
    except lmdb.Error as error:
        raise CupressoError(f"{name}: cannot be written: {error}.") from error


def _map(path: str, file: int) -> Tree:
    if (size := os.fstat(file).st_size) == 0:
        raise empty(path)
    try:
        tree = Tree(mmap.mmap(file, 0, access=mmap.ACCESS_READ))
    except ValueError as error:
        raise _damaged(path, error) from error
    if size < (needed := _size_in_use(tree)):
        raise CupressoError(
            f"{path}: data.mdb is truncated: it has {size} of {needed} bytes. "
            "Copy or create the database again."
        )
    if tree.meta.records == 0:
        raise empty(path)
    if tree.meta.records > size:
        raise _damaged(path, ValueError("its count of records is impossible"))
    return tree


def _size_in_use(tree: Tree) -> int:
    return (tree.meta.last_page + 1) * tree.meta.page_size


def _commit(environment: lmdb.Environment, batch: list[Record]) -> None:
    import lmdb

    while True:
        try:
            with environment.begin(write=True) as transaction:
                # Appending fills each page, but is refused for a key that is out of order.
                cursor = transaction.cursor()
                given, added = cursor.putmulti(batch, append=True)
                if added < given:
                    cursor.putmulti(batch)
            return
        except lmdb.MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])


def _damaged(path: str, error: Exception) -> CupressoError:
    reason = "a page lies outside data.mdb" if isinstance(error, IndexError) else error
    return CupressoError(f"{path}: cannot be read as an LMDB ({reason}).")
