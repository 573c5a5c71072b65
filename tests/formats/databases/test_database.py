import mmap
import os
import shutil
from contextlib import closing

import lmdb
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.databases.database import open_database, write_database
from cupresso.protos import caffe_pb2 as pb

RECORDS = [(b"b", b"2"), (b"c", b"3"), (b"a", b"1")]


@pytest.fixture
def path(tmp_path):
    assert write_database(tmp_path / "db", RECORDS) == 3
    return str(tmp_path / "db")


@pytest.mark.parametrize(
    ("start", "count", "values", "following"),
    [
        (None, 2, b"12", b"c"),
        (None, 3, b"123", b"a"),
        (b"c", 1, b"3", b"a"),
        (b"c", 8, b"31231231", b"b"),
        (b"b", 0, b"", b"b"),
        (b"aa", 1, b"2", b"c"),
        (b"z", 1, b"1", b"b"),
    ],
)
def test_records_come_in_key_order_and_wrap_around(path, start, count, values, following):
    with closing(open_database(path, pb.DataParameter.LMDB)) as database:
        read, key = database.read(start, count)
        assert (len(database), b"".join(read), key) == (3, values, following)


def test_readers_of_one_database_outlive_each_other(path):
    first, second = open_database(path, None), open_database(path + "/../db/", None)
    first.close()
    first.close()
    assert second.read(None, 1) == ([b"1"], b"b")
    del second
    lmdb.open(path).close()  # py-lmdb would refuse this if the dropped reader still held it.


def test_fingerprint_follows_the_records_and_not_the_path(path, tmp_path):
    def fingerprint(name, records):
        write_database(tmp_path / name, records)
        return open_database(str(tmp_path / name), None).fingerprint

    original = open_database(path, None).fingerprint
    assert fingerprint("same", RECORDS) == original
    assert fingerprint("shorter", RECORDS[1:]) != original
    assert fingerprint("edited", [*RECORDS, (b"c", b"4")]) != original


def test_reading_creates_and_changes_nothing(path, tmp_path):
    def listing():
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}

    before = listing()
    open_database(path, None).read(None, 5)
    with pytest.raises(CupressoError, match="no such database"):
        open_database(path + "_typo", None)
    assert listing() == before


@pytest.mark.parametrize(
    ("length", "expected"),
    [(0, "no records"), (100, "as an LMDB"), (3 * mmap.PAGESIZE - 1, "truncated")],
)
def test_a_cut_file_is_an_error_and_not_a_bus_error(path, length, expected):
    os.truncate(f"{path}/data.mdb", length)
    with pytest.raises(CupressoError, match=expected):
        open_database(path, None)


def test_what_is_no_usable_lmdb_is_named(path, tmp_path):
    write_database(tmp_path / "empty", [])
    (tmp_path / "level").mkdir()
    (tmp_path / "level/CURRENT").touch()
    for source, backend, expected in [
        (tmp_path / "empty", None, "no records"),
        (tmp_path / "level", None, "cannot be read as a LevelDB"),
        (tmp_path / "level", pb.DataParameter.LMDB, "Set backend: LEVELDB"),
        (tmp_path, None, "holds no data.mdb"),
        (f"{path}/data.mdb", None, "Give the folder"),
        (path, pb.DataParameter.LEVELDB, "Set backend: LMDB"),
    ]:
        with pytest.raises(CupressoError, match=expected):
            open_database(str(source), backend)


def test_the_map_grows_past_its_first_size(tmp_path):
    records = [(b"%03d" % index, bytes([index]) * 100_000) for index in range(150)]
    write_database(tmp_path / "db", iter(records))
    with lmdb.open(str(tmp_path / "db"), readonly=True) as database, database.begin() as reader:
        assert list(reader.cursor()) == records


def test_an_existing_database_is_never_overwritten(path):
    with pytest.raises(CupressoError, match="already exists"):
        write_database(path, [(b"x", b"y")])
    assert len(open_database(path, None)) == 3


def test_an_interrupted_write_leaves_nothing(path, tmp_path):
    def records():
        yield b"a", b"1"
        raise KeyboardInterrupt

    shutil.rmtree(path)
    with pytest.raises(KeyboardInterrupt):
        write_database(path, records())
    assert not list(tmp_path.iterdir())
