"""Unedited programs for OpenCV 4, run by `python -m caffe.dnn` under OpenCV 4 and 5."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, save

from support.nets import layer
from support.opencv import VERSIONS, run_python, run_script
from support.opencv_nets import IMAGE, NETS, save_nets

pytestmark = pytest.mark.usefixtures("folder")

PROGRAM = """
    from cv2.dnn import readNetFromCaffe

    def run(net, *names):
        net.setPreferableBackend(cv2.dnn.DNN_BACKEND_OPENCV)
        net.setInput(cv2.dnn.blobFromImage(given, 1 / 255, (20, 16), (104, 117, 123), True))
        return net.forward(*names)

    def model(kind, *arguments):
        made = kind(*arguments)
        assert made.setInputScale(1 / 255).setInputMean((104, 117, 123)) is not None
        assert isinstance(made, kind) and isinstance(made, cv2.dnn.Model)
        return made

    result = {"constant": cv2.dnn.DNN_BACKEND_HALIDE}
    result["classification"] = run(cv2.dnn.readNet("classes.caffemodel", "classes.prototxt", None))
    cv2.dnn.shrinkCaffeModel("boxes.caffemodel", "half.caffemodel")
    net = readNetFromCaffe("boxes.prototxt", "half.caffemodel")
    assert net.getLayer(net.getLayerId(net.getLayerNames()[-1])).type == "DetectionOutput"
    assert net.getLayer(0).outputNameToIndex("im_info") == -1
    (result["detection"],) = run(net, net.getUnconnectedOutLayersNames())
    assert net.getPerfProfile()[0] > 0

    result["boxes"] = model(cv2.dnn_DetectionModel, net).detect(given, 0.3)[2]
    files = "maps.prototxt", "maps.caffemodel"
    result["segmentation"] = model(cv2.dnn.SegmentationModel, *files).segment(given)
    result["pose"] = model(cv2.dnn_KeypointsModel, *files).estimate(given, 0.1)

    net = readNetFromCaffe("colours.prototxt", "maps.caffemodel")
    net.getLayer(net.getLayerId("ab")).blobs = [np.arange(10, dtype="f").reshape(2, 5, 1, 1)]
    result["colorization"] = run(net)

    class Crop:
        def __init__(self, params, blobs):
            pass

        def getMemoryShapes(self, inputs):
            return [[*inputs[0][:2], *inputs[1][2:]]]

        def forward(self, inputs):
            return [np.ascontiguousarray(inputs[0][:, :, 2:-2, 2:-2])]

    buffers = [np.fromfile(f"edges.{x}", "u1") for x in ("caffemodel", "prototxt")]
    net = cv2.dnn.readNet("caffe", *buffers)
    cv2.dnn_registerLayer("Crop", Crop)
    result["edges"] = run(net)
    cv2.dnn_unregisterLayer("Crop")

    net = cv2.dnn.readNet("tanh.onnx")
    assert type(net) is cv2.dnn.Net
    result["onnx"] = run(net)
    onnx_model = model(cv2.dnn.ClassificationModel, "tanh.onnx").setInputSize(20, 16)
    result["onnx model"] = onnx_model.predict(given)[0]
    try:
        readNetFromCaffe("absent.prototxt")
    except cv2.error:
        result["caught"] = True
"""


def save_onnx():
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, (1, 3, 16, 20)) for n in "xy")
    graph = helper.make_graph([helper.make_node("Tanh", ["x"], ["y"])], "tanh", [x], [y])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), "tanh.onnx")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_program_gives_what_it_gives_with_opencv_4_alone(version):
    save_nets()
    save_onnx()
    ending = layer(
        "Convolution", "convolution_param { num_output: 2 kernel_size: 1 }", "maps", "ab", "ab"
    )
    Path("colours.prototxt").write_text(
        'input: "x"' + NETS["maps"] + ending + layer("Silence", "", "ab", "", "hush")
    )
    expected = run_script(4, PROGRAM, IMAGE)
    check = "\n    assert type(readNetFromCaffe(*files)).__module__.startswith('caffe')"
    actual = run_script(version, PROGRAM + check, IMAGE, launcher=("-m", "caffe.dnn"))
    assert actual.keys() == expected.keys()
    assert len(expected["boxes"]) > 1
    for kind, wanted in expected.items():
        np.testing.assert_allclose(actual[kind], wanted, 1e-4, 1e-4, err_msg=kind, strict=True)


def test_a_script_gets_its_arguments_and_its_folder_and_importing_patches_nothing(folder):
    (folder / "app").mkdir()
    (folder / "app/beside.py").write_text("")
    (folder / "app/main.py").write_text("import sys, beside; print(__name__, sys.argv)")
    result = run_python(4, "-m", "caffe.dnn", "app/main.py", "--help", "-m")
    assert result.stdout == "__main__ ['app/main.py', '--help', '-m']\n"
    script = """if True:
        import sys, caffe
        assert "cv2" not in sys.modules
        import cv2
        theirs = cv2.dnn.readNet
        assert type(theirs) is type(len)
        caffe.dnn.install()
        ours = cv2.dnn.readNet
        caffe.dnn.install()
        assert theirs is not ours is cv2.dnn.readNet
    """
    run_python(4, "-c", script)


def test_a_missing_script_is_named():
    command = [sys.executable, "-m", "caffe.dnn", "absent.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "there is no file absent.py" in result.stderr
