"""Our reader of LMDB files, against py-lmdb."""

import os
import shutil

import lmdb
import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.databases.database import open_database, write_database

from support.platforms import IS_WINDOWS, posix_only

pytestmark = pytest.mark.usefixtures("folder")

RECORDS = [(b"%04d" % n, bytes([n % 256]) * 700) for n in range(300)]


@pytest.mark.parametrize("format_", [{}, {"lib_version": 1}], ids=["0.9", "1.0"])
@pytest.mark.parametrize(("count", "key_size"), [(1, 5), (60, 9), (3000, 9), (1500, 400)])
def test_a_database_with_a_history_reads_as_in_py_lmdb(count, key_size, format_):
    if format_ and int(lmdb.__version__.split(".")[0]) < 3:
        pytest.skip("This py-lmdb has no LMDB 1.0.")
    if format_ and IS_WINDOWS:
        pytest.skip("Under Wine, py-lmdb cannot create an LMDB 1.0.")
    rng = np.random.default_rng(count)
    with lmdb.open("db", map_size=1 << 26, sync=False, **format_) as environment:
        for _ in range(3):
            with environment.begin(write=True) as writer:
                for key in list(writer.cursor().iternext(values=False))[::3]:
                    writer.delete(key)
                for size in rng.choice([0, 1, 30, 801, 2030, 9001], count):
                    writer.put(rng.bytes(rng.integers(1, key_size)), rng.bytes(size))
        with environment.begin() as reader:
            keys, values = map(list, zip(*reader.cursor(), strict=True))
        database = open_database("db", None)
    assert len(database) == len(keys)
    assert database.read(None, 2 * len(keys)) == (values * 2, keys[0])
    numbers = rng.integers(len(keys), size=20).tolist()
    index = database.index(0, None)
    assert index.keys(numbers) == [keys[n] for n in numbers]
    assert index.values(numbers) == [values[n] for n in numbers]
    for n in numbers:
        assert database.read(keys[n], 1) == ([values[n]], keys[(n + 1) % len(keys)])


@pytest.mark.parametrize("options", [{"readonly": True}, {}, {"writemap": True}])
def test_a_script_may_open_the_database_before_or_after_us(options):
    write_database("db", RECORDS)
    first = open_database("db", None)
    with lmdb.open("db", **options) as environment:
        second = open_database("db", None)
        assert environment.stat()["entries"] == len(second) == 300
        assert first.read(b"0007", 1) == second.read(b"0007", 1) == ([RECORDS[7][1]], b"0008")


@posix_only("changes to a mapped file")
def test_a_commit_or_a_cut_is_reported_and_a_replaced_database_still_reads():
    for name in ("written", "cut", "replaced"):
        write_database(name, RECORDS)
    written, cut, replaced = (open_database(x, None) for x in ("written", "cut", "replaced"))
    with lmdb.open("written") as environment, environment.begin(write=True) as writer:
        writer.put(b"0100", b"new")
    os.truncate("cut/data.mdb", 0)
    shutil.rmtree("replaced")
    write_database("replaced", [(b"0000", b"new")])
    for database in (written, cut):
        with pytest.raises(CupressoError, match="has changed since the net was built"):
            database.read(None, 1)
    assert replaced.read(None, 1)[0] == [RECORDS[0][1]]


def test_damaged_pages_give_an_error_or_records_but_no_crash(folder):
    write_database("db", [(key * 60, value * (1 + 5 * (key[3] % 2))) for key, value in RECORDS])
    sound, rng, errors = (folder / "db/data.mdb").read_bytes(), np.random.default_rng(0), 0
    sound = sound[: -(-len(sound.rstrip(b"\0")) // 4096) * 4096]  # Windows adds unused pages.
    for _ in range(150):
        content = np.frombuffer(sound, np.uint8).copy()
        pages = rng.integers(len(content) // 4096, size=12)
        content[pages * 4096 + rng.integers(rng.choice([24, 160]), size=12)] = rng.integers(256)
        with open("db/data.mdb", "r+b") as file:  # Windows cannot cut a file that is still mapped.
            file.write(content.tobytes())
        try:
            open_database("db", None).read(b"01", 300)
        except CupressoError:
            errors += 1
    assert errors > 20
