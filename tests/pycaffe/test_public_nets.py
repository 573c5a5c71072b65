"""Nets and trained models from public repositories, against what real Caffe makes of them."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import caffe
from cupresso.backends.cpu import CpuBackend
from cupresso.backends.cpu.runtime.compiler import Compiler
from cupresso.backends.ir.precision import Precision
from cupresso.engine.net.net import Net
from cupresso.layers.core.context import Session
from cupresso.layers.core.registry import layer_types
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import read_net, read_solver
from cupresso.tools.caffe import main

from support.backends import backend_named, pretend_bfloat16
from support.commands import run_main
from support.corpus import corpus_entries
from support.peers import external_data
from support.programs import relative_error
from support.real_caffe import read_arrays

pytestmark = pytest.mark.external

MODELS = ["cifar10_quick_v1_binary", "deep_landmark_1F", "hyperlpr_char", "lenet_mnist"]
MODELS += ["mtcnn_det1", "mtcnn_det2", "silentface_retinaface_ssd", "ultraface_rfb320"]
MODELS += ["waifu2x_upresnet10"]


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


def test_a_deploy_net_builds_or_names_what_it_lacks():
    entries = [entry for entry in corpus_entries() if "deploy" in entry["kind"]]
    failures, known = {}, {*layer_types(), *pb.V1LayerParameter.LayerType.keys()}
    for entry in entries:
        try:
            Net(
                read_net(entry["path"], layer_types()),
                pb.NetState(phase="TEST"),
                Session(backend_named("reference")),
            )
        except caffe.CupressoError as error:
            failures[entry["file"]] = message = str(error)
            lacking = set(filter(None, entry["non_bvlc_types"].split(","))) - known
            assert all(kind in message for kind in lacking), message
            if entry["python_layers"] and not lacking:
                assert "there is no module" in message
    assert len(entries) - len(failures) >= 86, failures


def through_pycaffe(folder, inputs, outputs):
    net = caffe.Net(folder / "deploy.prototxt", folder / "weights.caffemodel", caffe.TEST)
    for name, array in inputs.items():
        if net.inputs:
            net.blobs[name].reshape(*array.shape)
            net.blobs[name].data[...] = array
        else:
            net.set_input_arrays(array, np.zeros(len(array), np.float32))
    assert set(net.forward()) <= set(outputs)
    return {name: net.blobs[name].data for name in outputs}


def through_dnn(folder, inputs, outputs):
    net = caffe.dnn.readNetFromCaffe(folder / "deploy.prototxt", folder / "weights.caffemodel")
    for name, array in inputs.items():
        net.setInput(array, name)
    writers = {
        top: x.name for x in read_net(folder / "deploy.prototxt").message.layer for top in x.top
    }
    return dict(zip(outputs, net.forward([writers[name] for name in outputs]), strict=True))


def through_onnx(folder, inputs, outputs):
    import onnxruntime

    files = f"--model={folder}/deploy.prototxt", f"--weights={folder}/weights.caffemodel"
    assert run_main(main, "export", *files, "--output=model.onnx") == 0
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape[0] == "batch"
    return dict(
        zip([x.name for x in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def reference_arrays(name):
    """The model's folder, its inputs and its outputs."""
    model = external_data() / "models" / name
    arrays = read_arrays(model / "io.npz")
    inputs, outputs = (
        {key.removeprefix(side): x for key, x in arrays.items() if key.startswith(side)}
        for side in ("in/", "out/")
    )
    return model, inputs, outputs


@pytest.mark.parametrize("name", MODELS)
def test_a_trained_model_keeps_its_best_class_or_its_detections_in_bf16(name, monkeypatch):
    pretend_bfloat16(monkeypatch)
    monkeypatch.setattr(caffe.runtime._shared, "precision", Precision.BF16)
    model, inputs, outputs = reference_arrays(name)
    outputs.pop("landmark", None)
    errors = []
    for key, actual in through_dnn(model, inputs, list(outputs)).items():
        expected = outputs[key]
        if key == "detection_out":
            actual, expected = (x[0, 0, x[0, 0, :, 2] > 0.5] for x in (actual, expected))
            assert len(expected)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01, strict=True)
        elif key.startswith(("prob", "scores")):
            axis = -1 if key == "scores" else 1
            is_tie = np.abs(expected.max(axis) - 0.5) < 0.01  # A map of scores has a few.
            assert np.all((actual.argmax(axis) == expected.argmax(axis)) | is_tie)
        errors.append(relative_error(actual, expected))
    assert max(errors) < 0.02


@pytest.mark.parametrize("route", [through_pycaffe, through_dnn, through_onnx])
@pytest.mark.parametrize("name", MODELS)
def test_a_trained_model_gives_its_reference_outputs(name, route, folder):
    model, inputs, outputs = reference_arrays(name)
    if route is not through_pycaffe:
        outputs.pop("landmark", None)  # the unused labels of a MemoryData
    found = route(model, inputs, list(outputs))
    assert found
    for key, actual in found.items():
        expected = outputs[key]
        if key == "detection_out" and route is not through_dnn:  # OpenCV pads with zeros.
            expected = expected[:, :, expected[0, 0, :, 2] > 0]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, err_msg=key, strict=True)
