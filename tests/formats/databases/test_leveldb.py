import os
import sys
import tempfile
from pathlib import Path

import pytest

from cupresso.errors import CupressoError
from cupresso.formats.databases.database import LEVELDB, open_database, write_database
from cupresso.formats.databases.leveldb_store import import_plyvel

from support.pictures import noise

pytestmark = pytest.mark.usefixtures("folder")

RECORDS = [(b"b", b"2"), (b"c", b"3"), (b"a", b"1")]


def write_large():
    """Enough for LevelDB to move records from its log into tables."""
    records = [(b"%03d" % n, noise(100_000, seed=n).tobytes()) for n in range(120)]
    write_database("db", records, LEVELDB)
    assert list(Path("db").glob("*.ldb"))
    return [value for _, value in records]


@pytest.mark.parametrize("start", [None, b"aa", b"c", b"z"])
@pytest.mark.parametrize("count", [0, 2, 3, 8])
def test_it_reads_as_an_lmdb_does(start, count):
    write_database("level", RECORDS, LEVELDB)
    write_database("lmdb", RECORDS)
    level, lmdb = open_database("level", None), open_database("lmdb", None)
    assert (len(level), level.read(start, count)) == (3, lmdb.read(start, count))


def test_two_readers_change_nothing_and_leave_nothing(folder, monkeypatch):
    def listing():
        return {file: (file.stat().st_mtime_ns, file.stat().st_size) for file in folder.rglob("*")}

    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    values = write_large()
    before = listing()
    first, second = open_database("db", LEVELDB), open_database("db", None)
    assert first.read(None, 120) == (values, b"000")
    first.close()
    assert second.read(b"119", 2) == ([values[-1], values[0]], b"001")
    del second
    assert listing() == before


@pytest.mark.parametrize("pattern", ["*.ldb", "*.log"])
@pytest.mark.parametrize("offset", [-50_000, -150_000])
def test_damage_is_an_error_and_not_a_shorter_database(pattern, offset):
    write_large()
    if pattern == "*.log":
        database = import_plyvel("db").DB(os.path.abspath("db"))
        database.put(b"late", noise(200_000).tobytes())
        database.close()
    with max(Path("db").glob(pattern)).open("r+b") as file:
        file.seek(offset, os.SEEK_END)
        file.write(bytes(100))
    with pytest.raises(CupressoError, match="db: cannot be read as a LevelDB"):
        open_database("db", None).read(None, 120)


def test_an_empty_one_is_refused():
    write_database("db", [], LEVELDB)
    with pytest.raises(CupressoError, match="no records"):
        open_database("db", None)


def test_the_missing_extra_is_named(folder, monkeypatch):
    for name in ("plyvel", "plyvel_next"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(CupressoError, match='the extra "leveldb"'):
        write_database("db", RECORDS, LEVELDB)
    assert not list(folder.iterdir())
