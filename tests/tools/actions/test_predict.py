"""`caffe predict` on images, beside what a script gets from OpenCV 4."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from cupresso.formats.models.blobs import write_mean
from cupresso.tools.caffe import main

from support.commands import run_main
from support.forks import save_model
from support.nets import layer, normal

CLASSIFIER = layer("InnerProduct", "inner_product_param { num_output: 7 }", "x", "a", "a")
CLASSIFIER += layer("Softmax", "", "a")


def _head(name, outputs):
    settings = f"convolution_param {{ num_output: {outputs} kernel_size: 3 stride: 3 }}"
    text = layer("Convolution", settings, "x", f"{name}0", f"{name}0")
    text += layer("Permute", "permute_param { order: [0, 2, 3, 1] }", f"{name}0", f"{name}1", name)
    return text + layer("Flatten", "", f"{name}1", name, f"{name}2")


DETECTOR = _head("offsets", 4) + _head("scores", 3) + layer("Sigmoid", "", "scores", "scores", "s")
DETECTOR += layer(
    "PriorBox", "prior_box_param { min_size: 4 variance: 0.1 }", "scores0 x", "priors", "priors"
)
DETECTOR += layer(
    "DetectionOutput",
    "detection_output_param { num_classes: 3 share_location: true background_label_id: 0 "
    "code_type: CENTER_SIZE keep_top_k: 20 nms_param { nms_threshold: 0.4 } }",
    "offsets scores priors",
)


@pytest.fixture(autouse=True)
def image(folder):
    cv2.imwrite("a.png", np.random.RandomState(0).randint(0, 256, (30, 50, 3), np.uint8))
    Path("labels.txt").write_bytes("\ufeff".encode() + b"".join(b"c %d\r\n" % n for n in range(7)))


def predict(capsys, text, *flags):
    model, weights = save_model(text, {"x": normal(10, 3, 9, 12)})
    code = run_main(main, "predict", "--model", model, "--weights", weights, *flags)
    out, err = capsys.readouterr()
    return err if code else out


def opencv(**options):
    net = cv2.dnn.readNetFromCaffe("model.prototxt", "model.caffemodel")
    net.setInput(cv2.dnn.blobFromImage(cv2.imread("a.png"), 1 / 255, (12, 9), **options))
    return net.forward()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--mean=104,117,123"], {"mean": (104, 117, 123)}),
        (["--mean=mean.binaryproto"], {"mean": (90, 100, 110)}),
        (["--mean=127.5", "--rgb"], {"mean": (127.5,) * 3, "swapRB": True}),
    ],
)
def test_top_classes(flags, options, capsys):
    write_mean("mean.binaryproto", np.broadcast_to([[[90.0]], [[100]], [[110]]], (3, 4, 4)))
    flags = *flags, "--scale=1/255", "--labels=labels.txt", "--top=3", "--json"
    found = json.loads(predict(capsys, CLASSIFIER, "a.png", *flags))["classes"]
    (scores,) = opencv(**options)
    best = np.argsort(-scores)[:3]
    assert [(x["class"], x["label"]) for x in found] == [(n, f"c {n}") for n in best]
    np.testing.assert_allclose([x["score"] for x in found], scores[best], rtol=1e-4)


def test_detections_are_in_the_images_own_pixels(capsys):
    flags = "a.png", "--scale=1/255", "--threshold=0.3"
    found = json.loads(predict(capsys, DETECTOR, *flags, "--json"))["detections"]
    rows = opencv()[0, 0]
    expected = rows[rows[:, 2] >= 0.3, 1:] * [1, 1, 50, 30, 50, 30]
    assert len(found) > 3
    actual = [[x["class"], x["score"], *x["box"]] for x in found]
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    lines = predict(capsys, DETECTOR, *flags).splitlines()
    assert (lines[0], len(lines)) == ("a.png", 1 + len(found))
    assert lines[1].startswith(f"  {expected[0, 1]:.4f}  {expected[0, 0]:.0f} at ")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["none.png"], "none.png"),
        (["labels.txt"], "labels.txt"),
        (["a.png", "--mean=1,2"], "for 3 channel(s)"),
        (["a.png", "--scale=1/0"], "such as 0.5"),
        (["a.png", "--blob=b"], 'no blob "b"'),
        (["a.png", "--blob=x"], "neither the scores"),
        (["a.png", "--labels=short.txt"], "no line for class"),
    ],
)
def test_mistakes_are_named(flags, words, capsys):
    Path("short.txt").write_text("one\n")
    assert words in predict(capsys, CLASSIFIER, *flags)
