import h5py
import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.models import blobs
from cupresso.formats.models.blobs import StoredBlob
from cupresso.formats.models.states import StoredState, write_state
from cupresso.formats.models.weights import (
    StoredLayer,
    check_hdf5_names,
    read_weights,
    write_weights,
)
from cupresso.protos import caffe_pb2 as pb

from support.peers import external_data

both_formats = pytest.mark.parametrize("hdf5", [False, True], ids=["binary", "hdf5"])

WEIGHT = StoredBlob(np.float32([[1, 2, 3], [4, 5, 6]]), diff=np.ones((2, 3), np.float32))
SCALAR = StoredBlob(np.array(7, np.float32), diff=np.array(8, np.float32))
LAYERS = [
    StoredLayer("a", {0: WEIGHT, 1: SCALAR}, pb.LayerParameter(type="InnerProduct")),
    StoredLayer("b", {0: WEIGHT, 1: SCALAR}, borrowed=frozenset({0})),
    StoredLayer("relu", {}),
]


def contents(layers):
    return {
        layer.name: {index: blob.data.tolist() for index, blob in layer.blobs.items()}
        for layer in layers
    }


def test_binary_file_is_a_net_with_definitions_and_shared_blobs_under_each_layer(tmp_path):
    write_weights(tmp_path / "w", "net", LAYERS, hdf5=False)
    net = pb.NetParameter.FromString((tmp_path / "w").read_bytes())
    assert (net.name, net.layer[0].name, net.layer[0].type) == ("net", "a", "InnerProduct")
    assert net.layer[1].blobs[0].data == [1, 2, 3, 4, 5, 6]
    assert contents(read_weights(tmp_path / "w")) == contents(LAYERS)
    assert not LAYERS[0].spec.blobs


def test_hdf5_leaves_borrowed_blobs_out_of_data_but_not_of_diff(tmp_path):
    write_weights(tmp_path / "w", "net", LAYERS, hdf5=True)
    with h5py.File(tmp_path / "w") as file:
        assert {name: list(group) for name, group in file["data"].items()} == {
            "a": ["0", "1"],
            "b": ["1"],
            "relu": [],
        }
        assert list(file["diff/b"]) == ["0", "1"]
    layers = read_weights(tmp_path / "w")
    assert contents(layers) == contents(LAYERS) | {"b": {1: 7}}
    assert layers[0].blobs[1].diff == 8


@both_formats
def test_awkward_names_come_back_unchanged(tmp_path, hdf5):
    names = ["conv", "conv/3x3", "/x//", "", ".", "größe", "50%2F"]
    write_weights(tmp_path / "w", "", [StoredLayer(name, {0: SCALAR}) for name in names], hdf5)
    assert contents(read_weights(tmp_path / "w")) == {name: {0: 7} for name in names}


def test_hdf5_names_are_checked_before_training(caplog):
    with pytest.raises(CupressoError, match=r'layer "a": .* earlier layer'):
        check_hdf5_names(["a", "b", "a"])
    with pytest.raises(CupressoError, match="earlier layer"):
        check_hdf5_names(["a/b", "a%2Fb"])
    check_hdf5_names(["a", "a/b"])
    assert "Caffe skips them" in caplog.text


def test_nested_groups_are_layers_with_slashes(tmp_path):
    with h5py.File(tmp_path / "w", "w") as file:
        file["data/a/0"], file["data/a/b/0"] = [1.0], [2.0]
    assert contents(read_weights(tmp_path / "w")) == {"a": {0: [1]}, "a/b": {0: [2]}}


def test_v0_and_v1_layers_are_read(tmp_path):
    blob = pb.BlobProto(num=1, channels=1, height=1, width=1, data=[3])
    old = [{"name": "v1", "blobs": [blob]}, {"layer": {"name": "v0", "blobs": [blob]}}]
    (tmp_path / "w").write_bytes(pb.NetParameter(layers=old).SerializeToString())
    assert contents(read_weights(tmp_path / "w")) == {"v1": {0: [[[[3]]]]}, "v0": {0: [[[[3]]]]}}


def test_a_field_number_that_a_fork_has_reused_is_not_parsed(tmp_path):
    layer = pb.LayerParameter(name="a", blobs=[{"data": [3]}]).SerializeToString()
    layer += b"\xa2\x09\x01\xff"  # Field 148, clip_param here, with a payload that is no message.
    (tmp_path / "w").write_bytes(b"\xa2\x06" + bytes([len(layer)]) + layer)
    assert contents(read_weights(tmp_path / "w")) == {"a": {0: 3}}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "it is empty"),
        (b"\n\n<!DOCTYPE html>\n<html></html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b'name: "net"\nlayer { name: "a" }\n', "prototxt"),
        (b"PK\x03\x04\x00\x00", "archive"),
        (b"\x0a\x03net", "no layers"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, expected):
    (tmp_path / "w").write_bytes(content)
    with pytest.raises(CupressoError, match=expected):
        read_weights(tmp_path / "w")


@both_formats
def test_truncated_weights_and_solver_states_are_refused(tmp_path, hdf5):
    path = tmp_path / "w"
    write_weights(path, "net", LAYERS, hdf5)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(CupressoError, match="truncated"):
        read_weights(path)
    write_state(path, StoredState(1, "w", 0, [WEIGHT]), hdf5)
    with pytest.raises(CupressoError, match="it is a solver state"):
        read_weights(path)


@pytest.mark.parametrize("route", ["link", "storage", "virtual"])
def test_hdf5_cannot_reach_other_files(tmp_path, route):
    other = str(tmp_path / "other")
    with h5py.File(other, "w") as file:
        file["x"] = np.ones(2, "f4")
    with h5py.File(tmp_path / "w", "w") as file:
        group = file.create_group("data/a")
        if route == "link":
            group["0"] = h5py.ExternalLink(other, "x")
        elif route == "storage":
            group.create_dataset("0", (2,), "f4", external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout((2,), "f4")
            layout[:] = h5py.VirtualSource(other, "x", (2,))
            group.create_virtual_dataset("0", layout)
    with pytest.raises(CupressoError, match="refers to another file"):
        read_weights(tmp_path / "w")


def test_weights_too_large_for_a_binary_proto_are_not_written(tmp_path):
    huge = StoredBlob(np.broadcast_to(np.float32(0), blobs.MAX_PROTO_BYTES // 4))
    with pytest.raises(CupressoError, match="snapshot_format: HDF5"):
        write_weights(tmp_path / "w", "net", [StoredLayer("a", {0: huge})], hdf5=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.external
def test_published_models_read_as_the_full_schema_reads_them():
    paths = sorted((external_data() / "models").glob("*/weights.caffemodel"))
    assert paths
    for path in paths:
        net = pb.NetParameter.FromString(path.read_bytes())
        for ours, layer in zip(read_weights(path), net.layer or net.layers, strict=True):
            assert ours.name == layer.name
            for blob, proto in zip(ours.blobs.values(), layer.blobs, strict=True):
                np.testing.assert_array_equal(blob.data.ravel(), list(proto.data))
