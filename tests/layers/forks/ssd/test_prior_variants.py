"""The boxes of SSD's own fork, of TextBoxes and of FaceBoxes, which share PriorBox's settings."""

from pathlib import Path

import numpy as np
import pytest

import caffe

from support.nets import input_layers, layer
from support.ssd import PRIOR_SETTINGS, recorded

pytestmark = pytest.mark.usefixtures("folder")


def priors_of(settings, predicted, head="", image=(1000, 1000), copies=1):
    """Return the priors of a 2 by 3 map, where the net predicts so many boxes in each cell."""
    text = head + input_layers({"x": (1, 1, 2, 3), "image": (1, 1, *image)})
    for name, outputs in (("offsets", 4 * predicted), ("scores", 2 * predicted)):
        convolution = f"convolution_param {{ num_output: {outputs} kernel_size: 1 }}"
        text += layer("Convolution", convolution, "x", f"{name}_map", f"{name}_map")
        text += layer("Flatten", "", f"{name}_map", name, name)
    names = [f"priors{number}" for number in range(copies)]
    for name in names:
        text += layer("PriorBox", f"prior_box_param {{ {settings} }}", "x image", name, name)
    text += layer("Concat", "concat_param { axis: 2 }", " ".join(names), "priors", "priors")
    detection = "detection_output_param { num_classes: 2 }"
    text += layer("DetectionOutput", detection, "offsets scores priors")
    Path("net.prototxt").write_text(text)
    return caffe.Net("net.prototxt", caffe.TEST).forward(["priors"])["priors"]


def test_the_ssd_dialect_rounds_sizes_down_and_does_not_clip():
    priors = priors_of(PRIOR_SETTINGS, 8, 'dialect: "ssd"', (40, 50))
    np.testing.assert_allclose(priors.ravel(), recorded("priors"), atol=1e-6)


@pytest.mark.parametrize("switch", ["", "denser_prior_boxes: true"])
def test_textboxes_repeats_each_box_half_a_cell_down(switch):
    settings = "min_size: 30 max_size: 60 aspect_ratio: [2, 5] flip: false clip: false"
    plain = priors_of(settings, 4)[0, 0].reshape(-1, 4)
    doubled = priors_of(f"{settings} {switch}", 8)[0, 0].reshape(-1, 2, 4)
    np.testing.assert_allclose(doubled[:, 0], plain, atol=1e-6)
    np.testing.assert_allclose(doubled[:, 1], np.add(plain, [0, 0.25, 0, 0.25]), atol=1e-6)


def test_two_layers_for_one_map_are_not_taken_for_textboxes():
    assert priors_of("min_size: 30", 2, copies=2).shape == (1, 2, 6 * 2 * 4)


def test_faceboxes_tiles_each_cell_with_its_small_squares():
    settings = "min_size: [32, 64, 128] step: 32 clip: false"
    cell = 1000 * priors_of(settings, 21)[0, 0].reshape(6, 21, 4)[1]  # around x = 48, y = 16
    expected = [(x, y, 31) for y in (0, 8, 16, 24) for x in (32, 40, 48, 56)]
    expected += [(x, y, 63) for y in (0, 16) for x in (32, 48)] + [(48, 16, 127)]
    actual = np.column_stack([(cell[:, :2] + cell[:, 2:]) / 2, cell[:, 2] - cell[:, 0]])
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert priors_of(settings, 3).shape == (1, 2, 6 * 3 * 4)


def test_sstd_stretches_the_widths_and_then_the_heights():
    settings = "min_size: 10 aspect_ratio: [0.5, 2] clip: false"
    resize = "mask_resize_param { output_height: 1 output_width: 1 }"
    head = layer("Input", "input_param { shape { dim: [1, 1, 2, 2] } }", "", "mask", "mask")
    head += layer("MaskResize", resize, "mask", "small", "small")
    boxes = 1000 * priors_of(settings, 5, head)[0, 0].reshape(-1, 4)[:5]
    expected = [(10, 10), (5, 10), (20, 10), (10, 5), (10, 20)]
    np.testing.assert_allclose(boxes[:, 2:] - boxes[:, :2], expected, atol=1e-3)
    assert priors_of(settings, 3, head).shape == (1, 2, 6 * 3 * 4)
    with pytest.raises(caffe.CupressoError, match="18 prior boxes and 2 classes do not fit"):
        priors_of(settings, 5)


def test_textboxes_plus_plus_moves_each_corner_of_a_prior():
    inputs = {
        "offsets": np.array([[0, 0, 0, 0, 1, 0, 0, 1, -1, 0, 0, -1]]),
        "scores": np.array([[0.25, 0.75]]),
        "priors": np.array([[[0.2, 0.4, 0.6, 0.6], [0.1, 0.5, 0.2, 0.2]]]),
    }
    settings = "detection_output_param { num_classes: 2 code_type: CENTER_SIZE use_polygon: true }"
    text = input_layers({name: x.shape for name, x in inputs.items()})
    Path("net.prototxt").write_text(text + layer("DetectionOutput", settings, " ".join(inputs)))
    (row,) = caffe.Net("net.prototxt", caffe.TEST).forward(**inputs)["y"][0, 0]
    corners = [0.24, 0.4, 0.6, 0.5, 0.56, 0.6, 0.2, 0.5]
    np.testing.assert_allclose(row, [0, 1, 0.75, 0.2, 0.4, 0.6, 0.6, *corners], atol=1e-6)
