"""Our framing of large arrays, against the protobuf library and h5py."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.models.blobs import StoredBlob, decode_blob
from cupresso.formats.models.weights import StoredLayer, read_weights, write_weights
from cupresso.protos import caffe_pb2 as pb

from support.nets import layer
from support.platforms import posix_only
from support.training import assert_identical, build_solver, dense, weights_in, weights_of

pytestmark = pytest.mark.usefixtures("folder")

VALUES = np.random.default_rng(0).standard_normal((70, 90), np.float32)
LAYERS = [StoredLayer("a", {0: StoredBlob(VALUES, -VALUES), 1: StoredBlob(VALUES.T)})]


def test_the_libraries_read_what_is_streamed():
    write_weights("binary", "net", LAYERS, hdf5=False)
    first, second = pb.NetParameter.FromString(Path("binary").read_bytes()).layer[0].blobs
    found = [np.reshape(x, (70, 90)) for x in (first.data, first.diff)]
    found.append(np.reshape(second.data, second.shape.dim).T)
    write_weights("hdf5", "net", LAYERS, hdf5=True)
    with h5py.File("hdf5") as file:
        found += file["data/a/0"][()], file["diff/a/0"][()], file["data/a/1"][()].T
    np.testing.assert_array_equal(found, [VALUES, -VALUES, VALUES] * 2)


def test_an_hdf5_file_of_very_many_layers_is_whole():
    layers = [StoredLayer(f"{n:04}", {0: StoredBlob(np.float32([n, -n]))}) for n in range(1500)]
    write_weights("many", "", layers, hdf5=True)
    with h5py.File("many") as file:
        assert [file[f"data/{n:04}/0"][1] for n in range(1500)] == [-n for n in range(1500)]


def test_large_blobs_of_every_age_are_read():
    blob = pb.BlobProto(shape={"dim": VALUES.shape}, data=VALUES.ravel())
    old = [{"name": "v1", "blobs": [blob]}, {"layer": {"name": "v0", "blobs": [blob]}}]
    net = pb.NetParameter(layer=[{"name": "new", "blobs": [blob]}], layers=old)
    Path("weights").write_bytes(net.SerializeToString())
    assert_identical(weights_in("weights"), dict.fromkeys(["new 0", "v1 0", "v0 0"], VALUES))
    Path("weights").write_bytes(net.SerializeToString()[:-9])
    with pytest.raises(CupressoError, match="truncated"):
        read_weights("weights")


def test_an_array_in_packed_and_unpacked_runs_keeps_its_order():
    run = pb.BlobProto(data=VALUES.ravel()).SerializeToString()
    unpacked = b"\x2d" + np.float32(7).tobytes()
    shape = pb.BlobProto(shape={"dim": [3 * VALUES.size + 1]}).SerializeToString()
    content = run + shape + run + unpacked + run
    expected = pb.BlobProto.FromString(content).data
    np.testing.assert_array_equal(decode_blob(memoryview(content)).data, expected)


@pytest.mark.parametrize("hdf5", [False, True])
@posix_only("mkfifo")
def test_weights_go_straight_into_a_pipe(hdf5):
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path("pipe").read_bytes)
        write_weights("pipe", "", LAYERS, hdf5)
    Path("copy").write_bytes(received.result())
    assert Path("pipe").is_fifo()
    np.testing.assert_array_equal(weights_in("copy")["a 0"], VALUES)


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_snapshot_needs_under_half_the_weights_size_in_memory(backend, kind):
    net = layer("Input", "input_param { shape { dim: [1, 1000] } }", "", "x")
    net += dense("ip", "x", 1500).replace("xavier", "uniform")
    solver = build_solver(net, backend, snapshot_format=kind, snapshot_diff=True, type="Adam")
    solver.snapshot()  # Imports are not counted.
    tracemalloc.start()
    try:
        state = solver.snapshot()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * 1000 * 1500 / 2
    assert_identical(weights_in(state.replace("solverstate", "caffemodel")), weights_of(solver.net))


@pytest.mark.parametrize(
    "settings", [{}, {"compression": "gzip"}, {"dtype": ">f4"}, {"dtype": "f8"}], ids=str
)
def test_mapping_an_hdf5_file_gives_its_values_however_they_are_stored(monkeypatch, settings):
    monkeypatch.setattr("cupresso.formats.models.hdf5._MIN_MAPPED", 1)
    with h5py.File("weights", "w", userblock_size=512) as file:
        file.create_dataset("data/a/0", data=VALUES, **settings)
        file.create_dataset("data/a/1", (5,), "f4")  # It has no storage yet.
    (found,) = read_weights("weights", mapped=True)
    assert isinstance(found.blobs[0].data, np.memmap) == (not settings)
    np.testing.assert_array_equal(found.blobs[0].data, VALUES)
    np.testing.assert_array_equal(found.blobs[1].data, np.zeros(5))
