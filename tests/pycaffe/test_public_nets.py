"""Nets and trained models from public repositories, against what real Caffe makes of them."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import caffe
from cupresso.backends.cpu import CpuBackend
from cupresso.backends.cpu.compiler import Compiler
from cupresso.protos.prototxt import read_net, read_solver

from support.corpus import corpus_entries
from support.peers import external_data
from support.real_caffe import read_arrays

pytestmark = pytest.mark.external

MODELS = {
    "cifar10_quick_v1_binary": "deploy",
    "deep_landmark_1F": "deploy",
    "hyperlpr_char": "deploy",
    "lenet_mnist": "deploy",
    "mtcnn_det1": "deploy",
    "mtcnn_det2": "deploy",
    "waifu2x_upresnet10": "bvlc_equivalent",
}


def test_every_file_that_caffe_parses_comes_out_in_todays_form():
    entries = [entry for entry in corpus_entries() if entry["caffe_parses"] == "yes"]
    assert len(entries) >= 112
    for entry in entries:
        read = read_solver if entry["kind"] == "solver" else read_net
        fields = {field.name for field, _ in read(entry["path"]).message.ListFields()}
        assert fields, entry["file"]
        assert not fields & {"layers", "input", "input_dim", "input_shape", "solver_type"}


def test_every_deploy_net_has_caffes_shapes_before_any_kernel_or_activation_exists():
    entries = [entry for entry in corpus_entries() if entry["caffe_builds"] == "yes"]
    assert len(entries) >= 55
    caffe.set_mode_cpu()
    caffe.Net(entries[0]["path"], caffe.TEST)  # The back end starts, once for each process.
    allocate = CpuBackend.allocate
    for entry in entries:
        with (
            mock.patch.object(Compiler, "address", side_effect=AssertionError("a kernel")),
            mock.patch.object(CpuBackend, "allocate", autospec=True, side_effect=allocate) as spy,
        ):
            net = caffe.Net(entry["path"], caffe.TEST)
            blobs = [(name, list(blob.shape)) for name, blob in net.blobs.items()]
            params = {name: [list(b.shape) for b in each] for name, each in net.params.items()}
        expected = json.loads(Path(f"{entry['path']}.shapes.json").read_text())
        assert blobs == list(expected["blobs"].items()), entry["file"]
        assert params == expected["params"], entry["file"]
        weights = 4 * sum(blob.count for each in net.params.values() for blob in each)
        assert sum(call.args[1] for call in spy.call_args_list) <= weights + 64, entry["file"]


@pytest.mark.parametrize("name", MODELS)
def test_a_trained_model_gives_caffes_outputs(name):
    folder = external_data() / "models" / name
    net = caffe.Net(folder / f"{MODELS[name]}.prototxt", folder / "weights.caffemodel", caffe.TEST)
    arrays = read_arrays(folder / "io.npz")
    for key in [key for key in arrays if key.startswith("in/")]:
        array = arrays.pop(key)
        if net.inputs:
            net.blobs[key[3:]].reshape(*array.shape)
            net.blobs[key[3:]].data[...] = array
        else:
            net.set_input_arrays(array, np.zeros(len(array), np.float32))
    assert {f"out/{output}" for output in net.forward()} == set(arrays)
    for key, expected in arrays.items():
        actual = net.blobs[key[4:]].data
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, err_msg=key, strict=True)
