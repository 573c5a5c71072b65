"""The cache of compiled kernels, on disk."""

import os
import stat
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from cupresso.backends import cache

from support.platforms import IS_WINDOWS, posix_only


@pytest.fixture(autouse=True)
def place(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_what_has_gone_unused_the_longest_makes_room_and_other_files_stay(place, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    monkeypatch.setattr(cache, "_WRITES_BETWEEN_TRIMS", 1)
    for age, name in enumerate("abc"):
        cache.write_entry(name, bytes(1000))
        os.utime(next(place.glob(f"{name}.*")), (age, age))
    (place / "thesis.txt").write_bytes(bytes(9000))
    assert cache.read_entry("a")
    cache.write_entry("d", bytes(1000))
    assert sorted(path.stem for path in place.iterdir()) == ["a", "c", "d", "thesis"]


@posix_only("file modes")
def test_it_is_private_and_trusts_nothing_that_another_could_have_written(place, monkeypatch):
    cache.write_entry("a", b"code")
    (entry,) = place.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (place, entry)] == [0o700, 0o600]
    entry.chmod(0o602)
    assert cache.read_entry("a") is None
    entry.chmod(0o600)
    assert cache.read_entry("a") == b"code"
    entry.rename(entry.with_stem("b"))
    assert cache.read_entry("b") is None
    cache.write_entry("a", b"code")
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.read_entry("a") is None


def test_processes_that_share_it_see_whole_entries():
    contents = [bytes([number]) * 300_000 for number in range(40)]
    cache.write_entry("a", contents[0])
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        writes = [pool.submit(cache.write_entry, "a", content) for content in contents * 3]
        while not writes[-1].done():
            # Windows cannot open a file while it is being replaced, which counts as a miss.
            entry = cache.read_entry("a")
            assert entry in contents or (IS_WINDOWS and entry is None)
