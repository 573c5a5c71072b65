import functools
import gzip
import hashlib
import http.server
import tarfile
import threading

import pytest

from cupresso.errors import CupressoError
from cupresso.tools import download
from cupresso.tools.download import DataSet, fetch

from support.commands import run_main
from support.peers import external_data

FILES = {"images": b"pixels" * 1000, "labels": b"digits"}
CHECKSUMS = {name: hashlib.md5(content).hexdigest() for name, content in FILES.items()}
LOOSE = DataSet(CHECKSUMS, mirrors=())
ARCHIVED = DataSet(CHECKSUMS, (), archive="set.tar.gz", archive_folder="set", notes=("note",))


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def url(site, monkeypatch):
    """The address of a server on loopback that serves `site`."""
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def publish(folder, files, suffix="", pack=bytes):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / (name + suffix)).write_bytes(pack(content))


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_files_come_packed_or_not_from_a_folder_or_a_url(tmp_path, site, url, suffix, pack):
    publish(site, FILES, suffix, pack)
    for name, source in (("a", str(site)), ("b", url)):
        fetch(LOOSE, tmp_path / name, [source])
        assert listing(tmp_path / name) == FILES


def test_an_archive_gives_only_the_files_of_the_set(tmp_path, site, url):
    expected = FILES | {"note": b"classes"}
    publish(tmp_path / "set", expected | {"readme.html": b"other"})
    with tarfile.open(site / "set.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "set", "set")
    for index, source in enumerate([url + "/", url + "/set.tar.gz", site, tmp_path]):
        fetch(ARCHIVED, tmp_path / str(index), [str(source)])
        assert listing(tmp_path / str(index)) == expected


def test_absent_cut_and_wrong_copies_fall_through_to_the_next_mirror(tmp_path, site, url):
    publish(site / "cut", FILES, ".gz", lambda content: gzip.compress(content)[:-9])
    publish(site / "wrong", FILES, ".gz", lambda content: b"<html>")
    publish(site / "good", FILES, ".gz", gzip.compress)
    mirrors = [f"{url}/{name}" for name in ("absent", "cut", "wrong", "good")]
    fetch(LOOSE, tmp_path / "out", mirrors)
    assert listing(tmp_path / "out") == FILES


def test_a_file_with_the_wrong_checksum_is_never_written(tmp_path, site, url):
    publish(site, FILES | {"labels": b"altered"})
    with pytest.raises(CupressoError, match="no good copy of labels"):
        fetch(LOOSE, tmp_path / "out", [url])
    assert listing(tmp_path / "out") == {"images": FILES["images"]}


def test_right_files_are_kept_and_cut_ones_completed(tmp_path, site):
    publish(tmp_path / "out", FILES | {"labels": b"dig"})
    publish(site, {"labels": FILES["labels"]})
    fetch(LOOSE, tmp_path / "out", [str(site)])
    assert listing(tmp_path / "out") == FILES


def test_another_data_set_with_the_same_names_is_not_replaced(tmp_path, site):
    publish(tmp_path / "out", theirs := FILES | {"labels": b"clothes"})
    publish(site, FILES)
    with pytest.raises(CupressoError, match="labels already exists"):
        fetch(LOOSE, tmp_path / "out", [str(site)])
    assert listing(tmp_path / "out") == theirs


@pytest.mark.external
@pytest.mark.parametrize(("name", "count"), [("mnist", 4), ("cifar10", 7)])
def test_checksums_match_the_real_data_sets(tmp_path, name, count):
    assert run_main(download.main, name, tmp_path, external_data() / "data" / name) == 0
    assert len(list(tmp_path.iterdir())) == count
