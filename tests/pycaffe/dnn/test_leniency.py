"""What OpenCV 4 accepts and Caffe does not: `caffe.dnn` runs it, and pycaffe refuses it."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from google.protobuf.text_format import Parse

import caffe
from cupresso.layers.forks.opencv.types import EXTRA_TYPES

from support.forks import CASES, save_model
from support.nets import assert_close, input_layers, layer, normal
from support.opencv_cases import ACTIVATIONS, CONVERTIBLE, GATED, MAP, OTHERS

pytestmark = pytest.mark.usefixtures("folder")

WITH_WEIGHTS = {
    "ChannelsPReLU": ("", [normal(4)]),
    "DataAugmentation": ("", [np.ones(1), normal(1, 3, 5, 5), normal(1, 3, 1, 1)]),
    "Convolution": ("convolution_param { num_output: 2 kernel_size: 1 }", [normal(2, 4, 1, 1)]),
    "Scale": ("", [np.full((1, 1), 2.5)]),
}


def both(text, inputs):
    Path("net.prototxt").write_text(input_layers({k: x.shape for k, x in inputs.items()}) + text)
    nets = [module.readNetFromCaffe("net.prototxt") for module in (caffe.dnn, cv2.dnn)]
    for net in nets:
        for name, array in inputs.items():
            net.setInput(np.ascontiguousarray(array, np.float32), name)
    return nets


def assert_same(ours, theirs, *names):
    actual, expected = ours.forward(*names), theirs.forward(*names)
    assert np.shape(actual) == np.shape(expected)
    assert_close(np.asarray(actual), np.asarray(expected), 2e-5)


@pytest.mark.parametrize("case", ACTIVATIONS + CONVERTIBLE + OTHERS, ids=lambda x: x.name)
def test_a_layer_gives_opencvs_result(case):
    assert_same(*both(case.text, case.inputs))


@pytest.mark.parametrize("kind", WITH_WEIGHTS)
def test_a_script_gives_the_weights(kind):
    """The convolution gets no bias, and the Scale one number for all channels."""
    settings, arrays = WITH_WEIGHTS[kind]
    x = normal(1, 3, 5, 5) if kind == "DataAugmentation" else MAP["x"]
    nets = both(layer(kind, settings), {"x": x})
    blobs = "".join(
        f"blobs {{ shape {{ dim: {list(a.shape)} }} data: {a.ravel().tolist()} }}" for a in arrays
    )
    weights = caffe.proto.caffe_pb2.NetParameter()
    Parse(f'layer {{ name: "layer" {blobs} }}', weights)
    Path("net.caffemodel").write_bytes(weights.SerializeToString())
    nets[0].getLayer(1).blobs = arrays
    theirs = cv2.dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
    theirs.setInput(np.float32(x))
    assert_same(nets[0], theirs)


def test_every_extra_type_has_a_case():
    tested = {case.kind for case in ACTIVATIONS + CONVERTIBLE + OTHERS} | set(WITH_WEIGHTS)
    assert set(EXTRA_TYPES) <= tested


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("Eltwise", "", "x gate"), "must have one shape"),
        (layer("Scale", "scale_param { axis: 0 }", "x gate"), "does not match"),
        (layer("Reshape", "reshape_param { shape { dim: 24 } }"), "do not make"),
        (layer("HardSwish"), "unknown layer type"),
        (layer("ReLU", "relu_param { extra: 1 }"), "unknown field"),
    ],
)
def test_pycaffe_stays_strict(text, message):
    assert_same(*both(text, GATED if "gate" in text else MAP))
    with pytest.raises(caffe.CupressoError, match=message):
        caffe.Net("net.prototxt", caffe.TEST)


def test_unknown_fields_are_skipped_with_a_warning(caplog):
    text = '\nauthor: "me"\n' + layer("ReLU", "relu_param { a { b: [1, 2] } negative_slope: 0.5 }")
    assert_same(*both(text, MAP))
    assert "net.prototxt:2: skipping unknown field(s), as OpenCV does: author, relu_param.a." in (
        caplog.text
    )


def test_a_setting_that_opencv_obeys_is_not_skipped():
    ours, theirs = both(layer("Softmax", "softmax_param { log_softmax: 1 }"), MAP)
    assert (theirs.forward() < 0).all()
    with pytest.raises(caffe.CupressoError, match='"log_softmax" is a setting of OpenCV'):
        ours.forward()


def test_inputs_with_no_shapes_keep_their_order():
    text = 'input: "b" input: "a"' + layer("Eltwise", "eltwise_param { coeff: [1, -1] }", "a b")
    net = caffe.dnn.readNetFromCaffe(text.encode())
    net.setInput([[1]])
    net.setInput([[5]], "a")
    assert net.forward().tolist() == [[4]]


def test_a_net_may_end_in_silence():
    ours, theirs = both(layer("ReLU") + layer("Silence", "", "y", "", "hush"), MAP)
    assert ours.getUnconnectedOutLayersNames() == theirs.getUnconnectedOutLayersNames() == ("hush",)
    assert_same(ours, theirs)
    assert_same(ours, theirs, ["hush"])


def test_a_convolution_is_named_after_each_of_its_tops():
    settings = "convolution_param { num_output: 2 kernel_size: 1 }"
    text = layer("Convolution", settings, "x x", "a b", "conv") + layer("ReLU", "", "b", "b") * 2
    files = save_model(text, MAP)
    ours, theirs = (module.readNetFromCaffe(*files) for module in (caffe.dnn, cv2.dnn))
    assert ours.getLayerNames() == theirs.getLayerNames() == ("a", "b", "layer", "layer_1")
    assert ours.getUnconnectedOutLayersNames() == theirs.getUnconnectedOutLayersNames()
    for net in (ours, theirs):
        net.setInput(np.float32(MAP["x"]))
    assert_same(ours, theirs, ["a", "layer_1"])
    np.testing.assert_array_equal(ours.forward("conv"), ours.forward("a"))


def test_opencv_reads_what_pycaffe_saves():
    """The saved settings must not clash with OpenCV's field numbers, nor be scalars with shapes."""
    texts = [(case.text, case.inputs) for case in {case.kind: case for case in CASES}.values()]
    texts.append((layer("PReLU", "prelu_param { channel_shared: true }"), MAP))
    for text, inputs in texts:
        files = save_model(text, inputs)
        caffe.Net(*files, caffe.TEST).save("saved.caffemodel")
        Path("bare.prototxt").write_text('input: "x"' + layer("PReLU"))
        theirs = cv2.dnn.readNetFromCaffe("bare.prototxt", "saved.caffemodel")
    assert theirs.getParam("layer").shape == (1, 1)
