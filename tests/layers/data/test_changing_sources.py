"""Data layers whose files move, change, are open elsewhere or hold a bad record."""

import os
import shutil
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import h5py
import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.databases.database import LEVELDB, LMDB, write_database
from cupresso.formats.databases.datum import encode_datum
from cupresso.formats.datasets.hdf5_rows import Table
from cupresso.formats.images import encode_image
from cupresso.formats.models import hdf5
from cupresso.layers.data import hdf5_data
from cupresso.tools import compute_image_mean

from support.batches import take
from support.commands import run_main
from support.nets import build_net, layer
from support.platforms import posix_only

pytestmark = pytest.mark.usefixtures("folder")

CHANGED = "has changed since the net was built"


def source(kind, block, path, settings="", more=""):
    text = f'{block}_param {{ source: "{path}" batch_size: 2 {settings} }} {more}'
    return layer(kind, text, "", "data label")


NETS = {
    "LMDB": source("Data", "data", "lmdb"),
    "LevelDB": source("Data", "data", "leveldb"),
    "HDF5": source("HDF5Data", "hdf5_data", "tables.txt"),
    "images": source("ImageData", "image_data", "images.txt"),
    "windows": source(
        "WindowData", "window_data", "windows.txt", "fg_fraction: 1", "transform_param{crop_size:2}"
    ),
}


def write_sources(value):
    """One of each kind, in which every pixel is `value`."""
    image = np.full((3, 2, 2), value, np.uint8)
    for name, kind in (("lmdb", LMDB), ("leveldb", LEVELDB)):
        shutil.rmtree(name, ignore_errors=True)
        write_database(name, [(b"0", encode_datum(image, 1))], kind)
    for name in ("a.h5", "b.h5"):
        with h5py.File(name, "w") as file:
            file["data"], file["label"] = [image] * 2, [1, 1]
    Path("a.png").write_bytes(encode_image(image, "png"))
    Path("tables.txt").write_text("a.h5\nb.h5\n")
    Path("images.txt").write_text("a.png 1\n")
    Path("windows.txt").write_text("# 0\na.png\n3\n2\n2\n1\n1 1 0 0 1 1\n")


def pixels(net):
    return np.unique(take(net, 3)[0]).tolist()


def let_the_file_clock_tick():
    time.sleep(0.02)


@pytest.mark.parametrize("kind", NETS)
def test_a_net_keeps_to_its_files_when_the_working_directory_moves(kind):
    write_sources(1)
    net = build_net(NETS[kind])
    os.mkdir("other")
    os.chdir("other")
    write_sources(2)
    assert pixels(net) == [1]


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("LevelDB", marks=posix_only("removal of open files")),
        "HDF5",
        "images",
        "windows",
    ],
)
def test_files_that_are_rewritten_after_the_build_are_reported(kind):
    write_sources(1)
    net = build_net(NETS[kind])
    let_the_file_clock_tick()
    write_sources(2)
    with pytest.raises(CupressoError, match=CHANGED):
        pixels(net)
    assert pixels(build_net(NETS[kind])) == [2]


def test_images_that_are_dated_in_the_future_or_get_a_new_mode_have_not_changed():
    write_sources(1)
    os.utime("a.png", (time.time() + 3600,) * 2)
    assert pixels(net := build_net(NETS["images"])) == [1]
    os.utime("a.png", (0, 0))
    os.chmod("a.png", 0o400)
    assert pixels(net) == [1]


def test_a_lone_hdf5_file_is_read_at_the_build_as_in_caffe():
    write_sources(1)
    Path("tables.txt").write_text("a.h5")
    net = build_net(NETS["HDF5"])
    write_sources(2)
    assert pixels(net) == [1]


@pytest.mark.parametrize(
    "options", [{}, {"mode": "r+"}, {"locking": True}, {"locking": False}, {"swmr": True}]
)
def test_a_script_may_have_an_hdf5_file_open_before_or_after_the_build(options):
    write_sources(1)
    first = build_net(NETS["HDF5"])
    let_the_file_clock_tick()
    with h5py.File("b.h5", **options) as file:
        second = build_net(NETS["HDF5"])
        assert pixels(first) == pixels(second) == [1]
        assert len(file["label"]) == 2
    assert pixels(first) == pixels(second) == [1]


@pytest.mark.parametrize("checksum_bytes", [0, 1 << 20])
def test_a_write_that_the_script_has_not_flushed_is_reported(monkeypatch, checksum_bytes):
    monkeypatch.setattr(hdf5_data, "CHECKSUM_BYTES", checksum_bytes)
    write_sources(1)
    with h5py.File("b.h5", "r+") as file:
        data, net = file["data"], build_net(NETS["HDF5"])
        let_the_file_clock_tick()
        assert pixels(net) == [1]
        data[1, 0, 0, 0] = 2
        with pytest.raises(CupressoError, match=f"b.h5 .*{CHANGED}"):
            pixels(net)


@pytest.mark.parametrize("label", [1, 2])
def test_a_script_that_closes_an_hdf5_file_just_after_a_read_is_judged_by_the_content(
    monkeypatch, label
):
    write_sources(1)
    table, reading, labels = Table("a.h5", ["label"], 1 << 20), hdf5.reading, [label]

    @contextmanager
    def reading_then_writing(*arguments, **options):
        with reading(*arguments, **options) as file:
            yield file
        if labels:
            let_the_file_clock_tick()
            with h5py.File("a.h5", "r+") as file:
                file["label"][0] = labels.pop()

    monkeypatch.setattr(hdf5, "reading", reading_then_writing)
    with nullcontext() if label == 1 else pytest.raises(CupressoError, match=CHANGED):
        assert table.read([range(2)])[0].tolist() == [1, 1]


def test_a_script_may_open_an_hdf5_file_while_a_thread_reads_it():
    write_sources(1)
    table, labels = Table("a.h5", ["label"]), []
    reader = threading.Thread(
        target=lambda: [labels.extend(table.read([range(2)])) for _ in range(60)]
    )
    reader.start()
    while reader.is_alive():
        h5py.File("a.h5").close()
    assert np.array_equal(labels, np.ones((60, 2)))


@pytest.mark.parametrize("kind", [LMDB, LEVELDB])
@pytest.mark.parametrize(
    "bad",
    [b"\xff\xfe", b"\x08\x01\x10\x02\x18\x02\x22\x01x", encode_datum(np.zeros((1, 3, 3), "u1"), 0)],
    ids=["garbage", "short", "other shape"],
)
def test_a_bad_record_is_named_by_database_and_key(kind, bad, capsys):
    sound = encode_datum(np.zeros((1, 2, 2), np.uint8), 0)
    write_database("db", [(b"k%d" % n, bad if n == 5 else sound) for n in range(8)], kind)
    for settings, backend in (("", "reference"), ("shuffle: true", "reference"), ("", "cuda")):
        with pytest.raises(CupressoError, match='db, key "k5"'):
            take(build_net(source("Data", "data", "db", settings), backend), 4)
    assert run_main(compute_image_mean.main, "db") == 1
    assert 'db, key "k5"' in capsys.readouterr().err


def test_an_image_of_another_shape_is_named_by_its_line():
    write_sources(1)
    Path("b.png").write_bytes(encode_image(np.zeros((3, 4, 4), np.uint8), "png"))
    Path("images.txt").write_text("a.png 1\nb.png 1\n")
    with pytest.raises(CupressoError, match=r"images.txt:2: b.png has shape \(3, 4, 4\)"):
        pixels(build_net(NETS["images"]))


def test_a_damaged_hdf5_chunk_is_named_by_dataset_and_rows():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", data=np.ones((4, 9)), compression="gzip")
        file["data"].id.write_direct_chunk((0, 0), b"not gzip")
    with pytest.raises(CupressoError, match=r"a\.h5: /data, rows 0 to 3: cannot be read"):
        Table("a.h5", ["data"]).read([range(4)])
