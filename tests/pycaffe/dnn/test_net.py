"""`caffe.dnn` beside `cv2.dnn` of OpenCV 4, and layers that users register."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import caffe
from cupresso.backends.cpu.kernels.contraction import ContractKernel
from cupresso.protos.foreign import user_classes

from support.backends import backend_named
from support.forks import save_model
from support.nets import assert_close, input_layers, layer, normal

pytestmark = pytest.mark.usefixtures("folder")


def convolution(name, bottom, settings="kernel_size: 3 pad: 1"):
    return layer(
        "Convolution", f"convolution_param {{ num_output: 16 {settings} }}", bottom, name, name
    )


BLOCK = (
    convolution("conv", "x")
    + layer("BatchNorm", "", "conv", "conv", "norm")
    + layer("Scale", "scale_param { bias_term: true }", "conv", "conv", "scale")
    + layer("ReLU", "", "conv", "conv", "relu")
)
NET = (
    BLOCK
    + convolution("deep", "conv", "kernel_size: 3 group: 16 bias_term: false")
    + layer("Scale", "", "deep", "deep", "scale2")
    + layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", "deep", "mean", "mean")
    + layer("InnerProduct", "inner_product_param { num_output: 9 }", "mean", "scores", "dense")
    + layer("Softmax", "", "scores", "prob", "softmax")
    + convolution("side", "conv", "kernel_size: 1")
    + layer("PReLU", "", "side", "side", "prelu")
)
X = normal(2, 3, 9, 8)
IMAGE = np.random.RandomState(0).randint(0, 256, (37, 50, 3)).astype(np.uint8)


def both(*arguments):
    return [module.readNetFromCaffe(*arguments) for module in (caffe.dnn, cv2.dnn)]


def test_names_and_outputs_are_opencvs():
    ours, theirs = both(*save_model(NET, {"x": X}))
    assert ours.getLayerNames() == theirs.getLayerNames()
    assert ours.getUnconnectedOutLayersNames() == theirs.getUnconnectedOutLayersNames()
    assert ours.getUnconnectedOutLayers().tolist() == theirs.getUnconnectedOutLayers().tolist()
    assert ours.getLayerId("deep") == theirs.getLayerId("deep")
    for x in (X, normal(1, 3, 20, 5)):
        for names in ((), ("dense",), ("relu",), (["softmax", "prelu"],)):
            for net in (ours, theirs):
                net.setInput(x, scalefactor=0.5, mean=(1, 2, 3))
            actual, expected = ours.forward(*names), theirs.forward(*names)
            assert type(actual) is type(expected)
            for pair in zip(actual, expected, strict=True):
                np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4, strict=True)


def test_a_folded_layer_can_still_be_asked_for_and_a_result_is_the_callers_own():
    files = save_model(BLOCK, {"x": X})
    net, plain = caffe.dnn.readNetFromCaffe(*files), caffe.Net(*files, caffe.TEST)
    net.setInput(X)
    found = {name: net.forward(name) for name in ("relu", "conv", "norm", "scale")}
    net.setInput(0 * X)
    net.forward()
    for name, array in found.items():
        assert_close(array, plain.forward(end=name, x=X)["conv"])


def test_a_block_is_one_product_and_new_sizes_compile_nothing():
    net = caffe.dnn.readNetFromCaffe(*save_model(BLOCK.replace("pad: 1", ""), {"x": X}))
    counts = []
    for side in range(40, 5, -3):
        net.setInput(normal(1, 3, side, side + 4))
        net.forward()
        counts.append(backend_named("cpu").compiler.kernel_count)
    assert len(set(counts)) == 1
    (planned,) = net._runner._built[1].executor.latest
    # Around it, input and output change their layout, and one bias is added. Nothing is packed.
    _, product, last, _ = planned.plan.ops  # The fourth counts the pass.
    assert isinstance(product.kernel, ContractKernel)
    assert len(last.reads) - len(last.writes) == 2


def test_buffers_and_read_net_and_an_input_with_no_shape():
    prototxt, weights = save_model(NET, {"x": X})
    Path("bare.prototxt").write_text('input: "x"' + NET)
    contents = [Path(path).read_bytes() for path in (prototxt, weights)]
    nets = [
        caffe.dnn.readNetFromCaffe(*contents),
        caffe.dnn.readNetFromCaffe(*(np.frombuffer(each, np.uint8) for each in contents)),
        caffe.dnn.readNet(weights, "bare.prototxt"),
        cv2.dnn.readNetFromCaffe(prototxt, weights),
    ]
    for net in nets:
        net.setPreferableBackend(caffe.dnn.DNN_BACKEND_OPENCV)
        net.setPreferableTarget(caffe.dnn.DNN_TARGET_CPU)
        net.setInput(X)
    for net in nets[:3]:
        assert_close(net.forward(), nets[3].forward())


@pytest.mark.parametrize(
    "image",
    [IMAGE, IMAGE[:, :, 0], IMAGE.astype(np.float32) / 3, np.dstack([IMAGE, IMAGE[:, :, :1]])],
    ids=["colour", "grey", "float", "alpha"],
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scalefactor": 1 / 255, "size": (30, 20), "mean": (104, 117, 123)},
        {"size": (64, 61), "mean": (1, 2, 3), "swapRB": True},
        {"size": (21, 24), "crop": True, "mean": 127.5},
        {"size": (80, 41), "crop": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("installed", [cv2, None], ids=["with OpenCV", "without"])
def test_blob_from_images(image, settings, installed, monkeypatch):
    monkeypatch.setattr("caffe.dnn.images.opencv", lambda: installed)
    images = [image, np.ascontiguousarray(image[::-1])]
    for name, given in (("blobFromImage", image), ("blobFromImages", images)):
        actual, expected = (getattr(x, name)(given, **settings) for x in (caffe.dnn, cv2.dnn))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-3, strict=True)


@pytest.mark.parametrize("options", [{}, {"eta": 0.99}, {"top_k": 50}])
def test_nms_boxes(options):
    rng = np.random.default_rng(0)
    given = rng.integers(5, 90, (700, 4)).tolist(), rng.random(700).tolist()
    for least in (0.2, 2):
        actual, expected = (x.NMSBoxes(*given, least, 0.6, **options) for x in (caffe.dnn, cv2.dnn))
        assert list(actual) == list(expected)


FOREIGN = """
layer { name: "a" type: "Gain" bottom: "x" top: "a"
  gain_param { factor: 2.5 mode: FAST sizes: [1, 2] inner { text: "a}b" on: true } }
  scale_param { axis: 1 extra: -3 }
}
"""


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.fields["gain_param"]["factor"] + self.blobs[0].data


def test_one_error_lists_every_missing_type():
    text = input_layers({"x": (1, 2)}) + FOREIGN + layer("Odd", "odd_param { a: 1 }", "a", "b")
    Path("net.prototxt").write_text(text)

    def first_pass(path):  # Until then, a class may be registered.
        net = caffe.dnn.readNetFromCaffe(path)
        net.setInput(np.ones((1, 2)))
        net.forward()

    for read in (first_pass, lambda path: caffe.Net(path, caffe.TEST)):
        with pytest.raises(
            caffe.CupressoError, match=r'net.prototxt:2: .*"Gain".* Also unknown: Odd\.'
        ):
            read("net.prototxt")


def test_a_typo_in_a_known_layer_stays_an_error_beside_a_foreign_one():
    Path("net.prototxt").write_text(FOREIGN + layer("ReLU", "relu_param { slope: 1 }", "a"))
    with pytest.raises(caffe.CupressoError, match=r'net.prototxt:6: .*unknown field "slope"'):
        caffe.Net("net.prototxt", caffe.TEST)


def test_a_registered_class_gets_the_unknown_fields_and_its_weights(request):
    request.addfinalizer(user_classes.clear)
    caffe.register_layer("Gain", Gain)
    Path("net.prototxt").write_text(input_layers({"x": X.shape}) + FOREIGN + layer("ReLU", "", "a"))
    net = caffe.Net("net.prototxt", caffe.TEST)
    assert net.layers[1].fields == {
        "gain_param": {
            "factor": 2.5,
            "mode": "FAST",
            "sizes": [1, 2],
            "inner": {"text": "a}b", "on": True},
        },
        "scale_param": {"axis": 1, "extra": -3},
    }
    net.params["a"][0].data[...] = 1
    net.save("net.caffemodel")
    fast = caffe.dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
    fast.setInput(X)
    assert_close(fast.forward(), (X * 2.5 + 1).clip(0))


class Middle:
    """As scripts for edge detection replace OpenCV's Crop."""

    def __init__(self, params, blobs):
        self.cut = params["offset"]

    def getMemoryShapes(self, inputs):
        return [[*inputs[0][:2], *(side - 2 * self.cut for side in inputs[0][2:])]]

    def forward(self, inputs):
        return [inputs[0][:, :, self.cut : -self.cut, self.cut : -self.cut]]


@pytest.mark.parametrize("is_late", [False, True])
def test_a_class_for_opencv_replaces_a_built_in_type(request, is_late):
    request.addfinalizer(lambda: caffe.dnn_unregisterLayer("Crop"))
    Path("net.prototxt").write_text('input: "x"' + layer("Crop", "crop_param { offset: 2 }", "x x"))
    net = caffe.dnn.readNetFromCaffe("net.prototxt")
    caffe.dnn_registerLayer("Crop", Middle)
    net = net if is_late else caffe.dnn.readNetFromCaffe("net.prototxt")
    net.setInput(X)
    np.testing.assert_array_equal(net.forward(), X[:, :, 2:-2, 2:-2])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda net: net.forward(), "Call setInput first"),
        (lambda net: net.setInput(X, "data"), 'no input "data". The net has x'),
        (lambda net: (net.setInput(X), net.forward("dence")), 'Did you mean "dense"'),
        (
            lambda net: (net.setInput(X[:, :2]), net.forward()),
            r'layer "conv": parameter 0 has shape',
        ),
        (lambda net: caffe.dnn.blobFromImage(None), "got NoneType. Note that cv2.imread"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(caffe.CupressoError, match=message):
        action(caffe.dnn.readNetFromCaffe(*save_model(NET, {"x": X})))


def test_weights_that_leave_a_layer_out_are_refused():
    net = caffe.dnn.readNetFromCaffe(
        save_model(NET, {"x": X})[0], save_model(BLOCK, {"x": X}, "part")[1]
    )
    net.setInput(X)
    with pytest.raises(caffe.CupressoError, match="no weights for deep, dense, side"):
        net.forward()
