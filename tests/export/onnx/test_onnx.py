"""`caffe export`, checked from outside: ONNX's own checker, and ONNX Runtime beside pycaffe."""

import os
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

import caffe
from cupresso.export.onnx.conversion import can_convert
from cupresso.export.onnx.graph import CONVERTERS
from cupresso.layers.core.registry import layer_types
from cupresso.tools.caffe import main

from support.commands import run_main
from support.forks import CASES, Case, save_model, uniform
from support.nets import assert_close, input_layers, layer, normal
from support.new_layers import NEW_LAYER_CASES
from support.opencv import run_script
from support.opencv_cases import ACTIVATIONS, CONVERTIBLE
from support.random_nets.comparison import prototxt
from support.random_nets.generator import random_net

pytestmark = pytest.mark.usefixtures("folder")

X = {"x": normal(2, 4, 7, 6)}
SEQUENCE = {"x": normal(5, 2, 3), "cont": (uniform(5, 2) > 0.3).astype(np.float32)}
MASKED = {"x": normal(2, 3, 5), "mask": np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], np.float32)}
STATISTICS = "statistic: [MEAN_RUN, PROPORTION, MEAN_EXCESS, MEAN_POSITION]"
MORE = [
    *NEW_LAYER_CASES,
    Case("Gather", "", X),
    Case("PSPNetBN", "bn_param { eps: 0.01 }", X),
    Case("PSPNetBN", "phase: TRAIN bn_param { momentum: 0.5 }", X),
    Case("Mask", "", MASKED),
    Case("RocketPooling", "", {"x": normal(2, 3, 5)}),
    Case("RocketPooling", f"rocket_pooling_param {{ num_thresholds: 2 {STATISTICS} }}", MASKED),
    Case("HydraPooling", "", {"x": normal(2, 16, 5)}),
    Case("HydraPooling", "hydra_pooling_param { group_size: 3 margin: 0.5 }", MASKED),
    Case("BatchNorm", "batch_norm_param { eps: 0.01 }", MASKED),
    Case("Pooling", "pooling_param { pool: AVE global_pooling: true }", MASKED),
    Case("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }", X),
    Case("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 pad: 1 }", X),
    Case("Pooling", "pooling_param { kernel_size: 2 stride: 2 pad: 1 }", X, "y z"),
    Case(
        "Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }", {"x": uniform(2, 2, 4, 3)}
    ),
    Case("Convolution", "convolution_param { num_output: 2 kernel_size: 4 pad: 1 pad_end: 2 }", X),
    Case("LSTM", "recurrent_param { num_output: 4 }", SEQUENCE),
    Case("DummyData", "dummy_data_param { shape { dim: 3 } data_filler { value: 2 } }", {}),
]
ONLY_FOR_TRAINING = {"Accuracy", "Data", "HDF5Data", "HDF5Output", "ImageData", "WindowData"}
ONLY_FOR_TRAINING |= {"BoxAnnotatorOHEM", "MarginInnerProduct", "SmoothL1LossOHEM"}
ONLY_FOR_TRAINING |= {"DenseImageData", "ImageLabelmapData", "ImageSegData", "SegAccuracy"}
ONLY_FOR_TRAINING |= {"LabelsequenceAccuracy", "SoftmaxWithLossOHEM"}
ONLY_FOR_TRAINING |= {"AnnotatedData", "DetectionEvaluate", "TSNVideoData", "VideoData"}


def export(prototxt, weights, *flags):
    return run_main(
        main, "export", f"--model={prototxt}", f"--weights={weights}", "--output=model.onnx", *flags
    )


def exported_session():
    onnx.checker.check_model("model.onnx", full_check=True)
    return onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])


def assert_agrees(files, inputs):
    session, net = exported_session(), caffe.Net(*files, caffe.TEST)
    for name, array in inputs.items():
        net.blobs[name].reshape(*array.shape)
        net.blobs[name].data[...] = array
    found = session.run(None, {name: np.asarray(x, np.float32) for name, x in inputs.items()})
    expected = net.forward()
    assert [each.name for each in session.get_outputs()] == list(expected)
    for actual, wanted in zip(found, expected.values(), strict=True):
        if wanted.shape[-1:] == (7,) and (wanted[..., 1] == -1).all():  # no detection
            wanted = wanted[:, :, :0]
        assert actual.shape == wanted.shape
        assert_close(actual, wanted, 1e-4)
    return session


def test_every_layer_for_inference_has_a_converter():
    lacking = {
        kind for kind in layer_types() if not can_convert(kind) and not kind.endswith("Loss")
    }
    assert lacking == {*ONLY_FOR_TRAINING, "Input", "MemoryData", "Python"}


@pytest.mark.parametrize(
    "case",
    [x for x in CASES + MORE if "Loss" not in x.kind and x.kind not in ONLY_FOR_TRAINING],
    ids=lambda x: x.name,
)
def test_a_layer_converts(case):
    files = save_model(case.text, case.inputs)
    assert export(*files) == 0
    assert_agrees(files, case.inputs)


@pytest.mark.slow
def test_random_nets_convert(folder, caplog):
    """Less their losses. Between them and the cases above, they use every converter."""
    used, refused = {case.kind for case in CASES + MORE}, []
    for seed in range(int(os.environ.get("RANDOM_NETS", 120))):
        net, layers = random_net(seed, folder), []
        known = set(net.inputs)
        if any(array.ndim == 0 for array in net.inputs.values()):
            continue  # In a deploy net, an Input with no axes still waits for its shape.
        for spec in net.layers:
            if can_convert(spec.type) and known.issuperset(spec.bottom):
                spec.phase = caffe.TEST
                layers.append(spec)
                known.update(spec.top)
        Path("net.prototxt").write_text(prototxt(net, layers))
        live = caffe.Net("net.prototxt", caffe.TEST)
        for name, blobs in live.params.items():
            for blob, array in zip(blobs, net.parameters.get(name, ()), strict=False):
                blob.data[...] = array
        live.save("net.caffemodel")
        caplog.clear()
        if export("net.prototxt", "net.caffemodel"):
            refused.append(f"{seed}: {caplog.messages[-1]}")
        else:
            used.update(spec.type for spec in layers)
    assert [line for line in refused if "cannot be exported" not in line] == []
    assert len(refused) < 10
    used.update(case.kind for case in ACTIVATIONS + CONVERTIBLE)
    assert set(CONVERTERS) - used == {"ChannelsPReLU"}  # which is PReLU's converter


CONVOLUTION = layer(
    "Convolution", "convolution_param { num_output: 3 kernel_size: 3 }", "x", "a", "a"
)
POOLING = layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 }", "a", "b", "b")


@pytest.mark.parametrize(
    ("head", "axes", "other"),
    [
        (layer("Softmax", "", "b"), ["batch", 4, "height", "width"], (3, 4, 12, 9)),
        (
            layer("InnerProduct", "inner_product_param { num_output: 2 }", "b"),
            ["batch", 4, 7, 6],
            (5, 4, 7, 6),
        ),
        (layer("Reshape", "reshape_param { shape { dim: 24 } }", "b"), [2, 4, 7, 6], (2, 4, 7, 6)),
    ],
)
def test_the_axes_that_the_net_leaves_free_are_free(head, axes, other):
    files = save_model(CONVOLUTION + POOLING + head, X)
    assert export(*files) == 0
    assert assert_agrees(files, {"x": normal(*other)}).get_inputs()[0].shape == axes


def export_text(text, inputs):
    """For a net with no weights that pycaffe may refuse. Returns the path of its prototxt."""
    shapes = {name: np.shape(array) for name, array in inputs.items()}
    Path("net.prototxt").write_text(input_layers(shapes) + text)
    assert export("net.prototxt", "") == 0
    return "net.prototxt"


SILENCED = Case("ReLU", "", X)
SILENCED.text += layer("Silence", "", "y", "", "hush")


@pytest.mark.slow
@pytest.mark.parametrize("case", [*ACTIVATIONS, *CONVERTIBLE, SILENCED], ids=lambda x: x.name)
def test_what_only_opencv_reads_converts(case):
    theirs = cv2.dnn.readNetFromCaffe(export_text(case.text, case.inputs))
    given = {name: np.float32(array) for name, array in case.inputs.items()}
    for name, array in given.items():
        theirs.setInput(array, name)
    assert_close(exported_session().run(None, given)[0], theirs.forward(), 1e-4)


PADDED_POOLINGS = [
    layer("Pooling", f"pooling_param {{ pool: {method} kernel_size: {k} stride: {s} pad: 1 }}")
    for method, k, s in (("AVE", 3, 2), ("AVE", 2, 2), ("MAX", 3, 3))
]


@pytest.mark.parametrize("text", PADDED_POOLINGS)
def test_a_padded_pooling_leaves_the_size_free(text):
    files = save_model(text, X)
    assert export(*files) == 0
    for height in range(4, 8):
        session = assert_agrees(files, {"x": normal(1, 4, height, height + 5)})
    assert session.get_inputs()[0].shape == ["batch", 4, "height", "width"]


def test_regions_of_every_size_are_pooled():
    settings = "roi_pooling_param { pooled_h: 2 pooled_w: 1 spatial_scale: 0.5 }"
    corners = np.sort(uniform(60, 2, 2) * 130 - 15, axis=1).reshape(-1, 4)
    inputs = {"x": normal(2, 3, 50, 45), "rois": np.c_[np.arange(60) % 2, corners]}
    files = save_model(layer("ROIPooling", settings, "x rois"), inputs)
    assert export(*files) == 0
    assert_agrees(files, inputs)


@pytest.mark.opencv5
def test_opencv_5_agrees_with_onnx_runtime():
    nets = [(case.text, case.inputs, case.inputs) for case in CASES + MORE]
    nets += [(text, X, {"x": normal(1, 4, 10, 13)}) for text in PADDED_POOLINGS]
    detector = next(case for case in CASES if case.kind == "DetectionOutput")
    nothing = detector.inputs | {"scores": 0 * detector.inputs["scores"]}
    nets.append((detector.text, detector.inputs, nothing))
    weightless = {case.text: case.inputs for case in ACTIVATIONS + CONVERTIBLE}
    nets += [(text, inputs, inputs) for text, inputs in weightless.items()]
    jobs, expected = {}, {}
    for number, (text, declared, given) in enumerate(nets):
        if can_convert(kind := text.split('"')[3]):
            if text in weightless:
                export_text(text, declared)
            else:
                assert export(*save_model(text, declared)) == 0
            given = {name: np.asarray(x, np.float32) for name, x in given.items()}
            session, path = exported_session(), f"{number}-{kind}.onnx"
            jobs[path] = given, [each.name for each in session.get_outputs()]
            expected[path] = session.run(None, given)
            os.rename("model.onnx", path)
    script = """
        result = {}
        for path, (inputs, outputs) in given.items():
            net = cv2.dnn.readNetFromONNX(path)
            for name, array in inputs.items():
                net.setInput(cv2.Mat(array, wrap_channels=False), name)
            result[path] = net.forward(outputs)
    """
    for path, outputs in run_script(5, script, jobs).items():
        for actual, wanted in zip(outputs, expected[path], strict=True):
            if wanted.size:
                assert actual.shape == wanted.shape, path
                assert_close(actual, wanted, 1e-4, path)
            else:
                assert actual is None or not actual.size, path


def test_a_wrong_converter_is_caught_and_nothing_is_written(monkeypatch, caplog):
    assert export(*save_model(layer("TanH"), X)) == 0
    earlier = Path("model.onnx").read_bytes()
    monkeypatch.setitem(CONVERTERS, "TanH", CONVERTERS["AbsVal"].__globals__["_softmax"])
    assert export(*save_model(layer("TanH"), X)) == 1
    assert 'the output "y" differs in ONNX Runtime' in caplog.text
    assert Path("model.onnx").read_bytes() == earlier


def test_all_that_cannot_be_converted_is_listed_and_no_module_is_imported(
    folder, monkeypatch, caplog
):
    prototxt, weights = save_model(CONVOLUTION, X)
    (folder / "sly.py").write_text("raise SystemExit(7)")
    monkeypatch.syspath_prepend(folder)
    with open(prototxt, "a") as file:
        file.write(layer("Python", 'python_param { module: "sly" layer: "A" }', "a", "b", "own"))
        file.write(layer("EuclideanLoss", "", "a b", "c", "loss"))
    assert export(prototxt, weights) == 1
    assert '"own" (Python), "loss" (EuclideanLoss)' in caplog.text


def test_names_stay_text():
    name = "<b>\"a\" & 'é'</b>"
    text = layer("ReLU", "", "x", "TOP", "NAME").replace("TOP", name.replace('"', '\\"'))
    assert export(*save_model(text.replace("NAME", name.replace('"', '\\"')), X)) == 0
    assert exported_session().get_outputs()[0].name == name
    assert onnx.load("model.onnx").graph.node[0].name.startswith(name)


def test_without_onnx_the_error_names_the_extra(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert export(*save_model(CONVOLUTION, X)) == 1
    assert 'the extra "onnx"' in caplog.text
