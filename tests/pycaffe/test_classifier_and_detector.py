from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import caffe

from support.real_caffe import Job, run_jobs

# Its output is its input, so a prediction shows what the net was given.
NET = """
    input: "data" input_shape { dim: [4, 3, 6, 6] }
    layer { name: "flat" type: "Flatten" bottom: "data" top: "flat" }
"""
FILES = "net.prototxt", "net.caffemodel"
MEAN = np.array([10.0, 20, 30])
SETTINGS = {"raw_scale": 255, "input_scale": 0.5, "channel_swap": (2, 1, 0)}
PIXELS = np.random.RandomState(0).randint(0, 256, (9, 10, 3)).astype(np.uint8)


@pytest.fixture(autouse=True)
def files(folder):
    Path(FILES[0]).write_text(NET)
    caffe.Net(FILES[0], caffe.TEST).save(FILES[1])
    Image.fromarray(PIXELS).save("image.png")


def as_input(pixels):
    return ((pixels[:, :, ::-1] - MEAN) * 0.5).transpose(2, 0, 1).ravel()


def test_a_classifier_takes_the_centre_or_the_mean_of_ten_crops():
    net = caffe.Classifier(*FILES, image_dims=(9, 10), mean=MEAN, **SETTINGS)
    images = [PIXELS / 255, PIXELS[::-1] / 255]
    assert_allclose(net.predict(images, oversample=False)[0], as_input(PIXELS[1:7, 2:8]), atol=1e-4)
    corners = (0, 0), (0, 4), (3, 0), (3, 4), (1, 2)
    crops = [PIXELS[::-1][y : y + 6, x : x + 6][:, ::side] for y, x in corners for side in (1, -1)]
    assert_allclose(net.predict(images)[1], as_input(np.mean(crops, axis=0)), atol=1e-4)
    assert net.predict([]).shape == (0, 108)


def test_a_detector_scores_each_window():
    net = caffe.Detector(*FILES, mean=MEAN, **SETTINGS)
    windows = [(0, 0, 9, 10), np.array([2.0, 3, 8, 9])]
    _, found = net.detect_windows(zip(["image.png"] * 2, [windows, []], strict=True))
    assert found["filename"] == "image.png"
    assert found["window"] is windows[1]
    assert_allclose(found["prediction"], as_input(PIXELS[2:8, 3:9]), atol=1e-4)
    with pytest.raises(ValueError, match="holds nothing"):
        net.detect_windows([("image.png", [(5, 5, 2, 2)])])


def test_context_beyond_the_image_reaches_the_net_as_zeros():
    net = caffe.Detector(*FILES, mean=MEAN, context_pad=1, **SETTINGS)
    # Rows 0 to 4 grow by half to -1 to 5, which shrink by 6/7: one row lies outside.
    seen = net.transformer.preprocess("data", net.crop(np.ones((9, 10, 3)), (0, 3, 3, 6)))
    assert_allclose(seen[:, 0], 0, atol=1e-5)
    assert_allclose(seen[:, 1:].reshape(3, -1).T, [(255 - MEAN) / 2] * 30)
    with pytest.raises(ValueError, match="does not fit"):
        net.configure_crop(3)


@pytest.mark.caffe
def test_predictions_are_those_of_real_caffe(folder):
    script = """
        import functools, skimage.transform
        caffe.io.resize = functools.partial(skimage.transform.resize, mode="constant")  # as master
        net = caffe.Classifier(*files, image_dims=(7, 9), mean=given["mean"], **settings)
        results["centre"] = net.predict([caffe.io.load_image("image.png")], oversample=False)
        net = caffe.Detector(*files, mean=given["mean"], **settings)
        results["window"] = net.detect_windows([("image.png", [(1, 2, 9, 9)])])[0]["prediction"]
    """
    job = Job(script, {"files": FILES, "settings": SETTINGS}, {"mean": MEAN})
    (theirs,) = run_jobs([job], folder)
    net = caffe.Classifier(*FILES, image_dims=(7, 9), mean=MEAN, **SETTINGS)
    centre = net.predict([caffe.io.load_image("image.png")], oversample=False)
    assert_allclose(centre, theirs["centre"], atol=1e-3)
    net = caffe.Detector(*FILES, mean=MEAN, **SETTINGS)
    (found,) = net.detect_windows([("image.png", [(1, 2, 9, 9)])])
    assert_allclose(found["prediction"], theirs["window"], atol=1e-3)
