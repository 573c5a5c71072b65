"""The rest of OpenCV 4's interface, beside OpenCV 4 itself."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import caffe

from support.forks import save_model
from support.nets import assert_close, layer, normal
from support.opencv_nets import IMAGE, INPUT, NETS, convolution

pytestmark = pytest.mark.usefixtures("folder")

X = np.float32(INPUT["x"])
FILES = "model.prototxt", "model.caffemodel"

LEFT_OUT = {
    "They read or describe other frameworks' models, which stay OpenCV's.": """
        Net_readFromModelOptimizer Net.readFromModelOptimizer readNetFromDarknet readNetFromONNX
        readNetFromModelOptimizer readNetFromTFLite readNetFromTensorflow readNetFromTorch
        readTensorFromONNX readTorchBlob writeTextGraph Net.dumpToPbtxt""",
    "They are made for particular ONNX and TensorFlow models.": """
        TextDetectionModel TextDetectionModel_DB TextDetectionModel_EAST TextRecognitionModel""",
    "They need OpenVINO or Halide, and raise in OpenCV's wheels too.": """
        getInferenceEngineBackendType getInferenceEngineCPUType getInferenceEngineVPUType
        releaseHDDLPlugin resetMyriadDevice setInferenceEngineBackendType Net.forwardAsync
        Net.setHalideScheduler""",
    "They are for 8-bit nets, and all arithmetic here is float32.": """
        Net.quantize Net.getInputDetails Net.getOutputDetails""",
    "They build a net without a prototxt. Use caffe.NetSpec.": """
        Net.addLayer Net.addLayerToPrev Net.connect""",
    "They run a layer outside its net, but here a layer only records its part of a plan.": """
        Layer.finalize Layer.run""",
    "They come from cv2.Algorithm, and do nothing for a layer.": """
        Layer.clear Layer.empty Layer.getDefaultName Layer.read Layer.save Layer.write""",
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def both(text, inputs=INPUT):
    save_model(text, inputs)
    return [module.readNetFromCaffe(*FILES) for module in (caffe.dnn, cv2.dnn)]


def assert_alike(actual, expected):
    """The same nesting, types, shapes and values."""
    if isinstance(expected, tuple):
        assert type(actual) is tuple
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, str):
        assert actual == expected
    else:
        assert type(actual) is type(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_all_that_is_left_out_has_a_reason():
    lacking = {name for name in public(cv2.dnn) if not hasattr(caffe.dnn, name)}
    for name in public(cv2.dnn) - lacking:
        ours, theirs = getattr(caffe.dnn, name), getattr(cv2.dnn, name)
        if isinstance(theirs, int):
            assert ours == theirs
        elif isinstance(theirs, type):
            ours = both(layer("ReLU"))[0].getLayer(1) if name == "Layer" else ours
            lacking |= {f"{name}.{member}" for member in public(theirs) - public(ours)}
    assert lacking == set(" ".join(LEFT_OUT.values()).split())
    outside = {
        name[4:] for name in dir(cv2) if name.startswith("dnn_") and not hasattr(caffe, name)
    }
    assert outside - lacking == {"DictValue", "Image2BlobParams"}  # caffe.dnn has cv2's own


def test_without_opencv_the_error_says_what_needs_it(monkeypatch):
    for module in ("opencv", "installation"):
        monkeypatch.setattr(f"caffe.dnn.{module}.opencv", lambda: None)
    with pytest.raises(AttributeError, match="softNMSBoxes needs OpenCV"):
        _ = caffe.dnn.softNMSBoxes
    with pytest.raises(caffe.CupressoError, match="install needs OpenCV"):
        caffe.dnn.install()


VARIED = (
    convolution("conv", "x", 6)
    + convolution("deep", "conv", 6, "kernel_size: 3 group: 3")
    + layer("BatchNorm", "", "deep", "deep", "norm")
    + layer("Scale", "scale_param { bias_term: true }", "deep", "deep", "scale")
    + layer("LRN", "lrn_param { local_size: 3 alpha: 0.1 }", "deep", "lrn", "lrn")
    + layer("MVN", "", "lrn", "mvn", "mvn")
    + layer("Eltwise", "", "lrn mvn", "sum", "sum")
    + layer("Pooling", "pooling_param { pool: AVE kernel_size: 2 }", "sum", "mean", "mean")
    + layer("Slice", "slice_param { slice_point: 2 }", "mean", "left right", "slice")
    + layer("Softmax", "", "left", "prob", "prob")
)


@pytest.mark.parametrize("text", [VARIED, *NETS.values()], ids=["varied", *NETS])
def test_shapes_flops_and_memory(text):
    ours, theirs = both(text)
    shape = [2, 3, 16, 20]
    calls = [("getLayerTypes",), ("getLayersCount", "Convolution"), ("getLayersShapes", shape)]
    calls += [("getLayersShapes", [shape]), ("getFLOPS", shape), ("getFLOPS", [shape])]
    calls += [("getMemoryConsumption", shape), ("getMemoryConsumption", 1, shape)]
    calls += [("getFLOPS", number + 1, shape) for number in range(len(theirs.getLayerNames()))]
    for name, *arguments in calls:
        actual, expected = (getattr(net, name)(*arguments) for net in (ours, theirs))
        assert_alike(actual, expected)
        assert not isinstance(expected, int) or actual == expected


def test_every_form_of_forward():
    nets = both(VARIED)
    for net in nets:
        net.setInputsNames(["image"])
        net.setInput(X, "image")
    for call in (
        lambda net: net.forward(None),
        lambda net: net.forward(outputName="mean"),
        lambda net: net.forward(None, "slice"),
        lambda net: net.forward(outputBlobs=None, outputName="slice"),
        lambda net: net.forward(outBlobNames=["prob", "sum"]),
        lambda net: net.forward(("prob", "sum"), None),
        lambda net: net.forwardAndRetrieve(["slice", "prob"]),
        lambda net: net.getLayer(0).outputNameToIndex("image"),
        lambda net: net.registerOutput("second", net.getLayerId("slice"), 1),
        lambda net: net.getUnconnectedOutLayersNames(),
        lambda net: net.forward("second"),
    ):
        assert_alike(*map(call, nets))
    assert '3 [label="norm\\nBatchNorm" shape=box]\n\t2 -> 3' in nets[0].dump()


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("count", [1, 2], ids=["without its bias", "with it"])
def test_weights_are_read_and_replaced(has_run, count):
    """OpenCV takes new weights only before its first pass, and we at any time."""
    ours, theirs = both(VARIED)
    for net in (ours, theirs):
        net.setInput(X)
    if has_run:
        ours.forward()
    for name in theirs.getLayerNames():
        for fact in ("name", "type", "blobs", "preferableTarget"):
            assert_alike(getattr(ours.getLayer(name), fact), getattr(theirs.getLayer(name), fact))
    for net in (ours, theirs):
        net.setParam("scale", 1, np.float32(normal(6, 1)))
        net.getLayer(2).blobs = [-net.getParam("deep"), net.getParam(2, 1) + 1][:count]
    assert_alike(ours.getLayer("deep").blobs, theirs.getLayer("deep").blobs)
    assert_alike(ours.forward("scale"), theirs.forward("scale"))


def test_a_custom_layer_gets_its_fields_and_weights_when_it_is_registered_late(request):
    class Gain:
        def __init__(self, params, blobs):
            self.gain = float(params["factor"]) * blobs[0].item()

        def getMemoryShapes(self, inputs):
            return inputs

        def forward(self, inputs):
            return [inputs[0] * self.gain]

    text = layer("Gain", "gain_param { factor: 3 }") + layer("Gain", "factor: 5", "y", "z")
    net = caffe.dnn.readNetFromCaffe(f'input: "x" {text}'.encode())
    request.addfinalizer(lambda: caffe.dnn_unregisterLayer("Gain"))
    caffe.dnn_registerLayer("Gain", Gain)
    net.getLayer(1).blobs, net.getLayer(2).blobs = [[2]], [[7]]
    net.setInput(X)
    assert_close(net.forward(), X * 210)


def test_layers_are_timed_only_if_their_times_are_read():
    ours, theirs = both(VARIED)
    assert ours.getPerfProfile()[0] == 0
    for net in (ours, theirs):
        net.setInput(X)
    expected, _ = ours.forward("lrn"), theirs.forward()
    executor = ours._runner._built[1].executor
    total, times = ours.getPerfProfile()
    assert not executor.latest[0].stage.split
    assert times.shape == theirs.getPerfProfile()[1].shape
    assert times.sum() == pytest.approx(total)
    assert (times[[0, 1, 4]] > 0).all()
    assert not (times / 1000)[5:].any()
    np.testing.assert_array_equal(ours.forward("lrn"), expected)
    assert not executor.latest[0].stage.split


def test_threads_that_share_a_net_get_their_own_answers():
    net, barrier = both(layer("Power", "power_param { scale: 2 }"))[0], threading.Barrier(4)

    def ask(value):
        net.setInput(X * 0 + value)
        barrier.wait(30)  # All have set their inputs before any runs.
        return net.forward().mean(), net.forward().mean()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [(2 * n, 2 * n) for n in range(4)]
    net.setInput(X)
    with ThreadPoolExecutor(1) as pool:  # A thread that has set nothing takes the latest input.
        assert_close(pool.submit(net.forward).result(), 2 * X)


@pytest.mark.parametrize(
    ("kind", "text", "call"),
    [
        ("Model", "maps", lambda model: model.setOutputNames(["pool"]).predict(IMAGE)),
        (
            "Model",
            "maps",
            lambda model: (
                model.setInputScale((0.001, 0.002, 0.003)).setInputSize(32, 24).predict(IMAGE)
            ),
        ),
        ("ClassificationModel", "classes", lambda model: model.classify(IMAGE)),
        (
            "ClassificationModel",
            "classes",
            lambda model: model.setEnableSoftmaxPostProcessing(True).classify(IMAGE),
        ),
        ("DetectionModel", "boxes", lambda model: model.detect(IMAGE, confThreshold=0.3)),
        ("DetectionModel", "boxes", lambda model: model.detect(IMAGE, 2)),
        ("SegmentationModel", "maps", lambda model: model.segment(IMAGE)),
        ("KeypointsModel", "maps", lambda model: model.estimate(IMAGE, 3)),
    ],
)
def test_a_model_gives_opencvs_result(kind, text, call):
    save_model(NETS[text], INPUT)
    models = [getattr(module, f"dnn_{kind}")(*FILES) for module in (caffe, cv2)]
    for model in models:
        model.setInputParams(1 / 255, (20, 16), (104, 117, 123), swapRB=True, crop=True)
    assert_alike(*map(call, models))


def test_shrunk_weights_are_opencvs():
    save_model(NETS["classes"], INPUT)
    caffe.Net(*FILES, caffe.TEST).save("whole")
    for module in (caffe.dnn, cv2.dnn):
        module.shrinkCaffeModel("whole", module.__name__)
    ours, theirs = (caffe.Net(FILES[0], name, caffe.TEST) for name in ("caffe.dnn", "cv2.dnn"))
    np.testing.assert_array_equal(ours.params["scores"][0].data, theirs.params["scores"][0].data)
    assert Path("caffe.dnn").stat().st_size < 0.7 * Path("whole").stat().st_size


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda net: net.setInput(None), "numbers for the blob, but got None"),
        (lambda net: net.setInput("1"), "but got str"),
        (lambda net: net.setInput([1, None]), "but got list of object"),
        (lambda net: net.setInput(X, mean=(1, np.nan)), "finite numbers for mean"),
        (lambda net: net.setInput(X, 0), "a string for the input's name"),
        (lambda net: net.forward(3), "a list of names"),
        (lambda net: net.getLayer(None), "a layer's name or a number up to 1"),
        (lambda net: net.getLayer(net.getLayerId("typo")), "got -1"),
        (lambda net: net.getParam("layer"), "has 0 blob"),
        (lambda net: setattr(net.getLayer(1), "blobs", [None]), "but got None"),
        (lambda net: caffe.dnn.blobFromImage(IMAGE, "2"), "for scalefactor, but got str"),
        (lambda net: caffe.dnn.blobFromImage(IMAGE, 1, 300), "a width and a height"),
        (lambda net: caffe.dnn.NMSBoxes(None, [1], 0.5, 0.5), "for bboxes, but got None"),
        (lambda net: caffe.dnn.readNetFromCaffe(None), "Give the prototxt"),
        (lambda net: caffe.dnn.readNetFromCaffe(FILES[0], 5), "for the weights, but got int"),
        (lambda net: caffe.dnn.readNet(FILES[0], None, "darknet"), "Caffe's models alone"),
        (lambda net: caffe.dnn.readNetFromCaffe(b"max_iter: 5"), "this is a solver"),
        (lambda net: caffe.dnn.DetectionModel(net).detect(IMAGE), "must end in DetectionOutput"),
        (lambda net: caffe.dnn.Model(net).predict(None), "imread returns None"),
    ],
)
def test_a_wrong_argument_is_named_in_an_error_of_both_libraries(action, message):
    with pytest.raises(cv2.error, match=message) as caught:
        action(both(layer("ReLU"))[0])
    assert isinstance(caught.value, caffe.CupressoError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def onnx_file():
    nodes = [onnx.helper.make_node("Relu", [f"x{n}"], [f"x{n + 1}"]) for n in range(20)]
    model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "net", [], []))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (onnx_file(), "an ONNX model"),
        (b'node {\n  name: "x"\n}', "a TensorFlow graph"),
        (b"\n\x30\n\x05input\x12\x0bPlaceholder*\x0b", "a TensorFlow graph"),
        (b"\x1c\0\0\0TFL3", "a TensorFlow Lite model"),
        (b"# YOLO\r\n[net]\r\nbatch=1", "a Darknet model"),
        (np.int32([0, 2, 0, 5]).tobytes(), "a Darknet model"),
        (pickle.dumps({}), "a PyTorch checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_frameworks_file_is_named(content, kind):
    save_model(layer("ReLU"), INPUT)
    Path("other").write_bytes(content)
    for arguments in (["other"], [content], [FILES[0], "other"], [FILES[0], content]):
        with pytest.raises(caffe.CupressoError, match=f"but it is {kind}"):
            caffe.dnn.readNetFromCaffe(*arguments)
