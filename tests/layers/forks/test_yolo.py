"""The layers of nets that were converted from Darknet."""

import cv2
import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError

from support.forks import YOLO_CASES, save_model
from support.nets import EVERY_BACKEND, assert_close, layer, normal, run_layers


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_mish_follows_its_formula_far_from_zero(backend):
    x = np.array([[-1e4, -60, -15, -1.2, 0, 0.3, 9, 19, 21, 100, 1e4]])
    result = run_layers(layer("Mish"), {"x": x}, backend, top_gradients={"y": np.ones_like(x)})
    gate = np.tanh(np.logaddexp(0, x))
    slope = gate + x * np.exp(-np.logaddexp(0, -x)) * (1 - gate**2)
    np.testing.assert_allclose(result.tops["y"], x * gate, rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(result.gradients["x"], slope, rtol=1e-5, atol=1e-6)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def detections(text, inputs):
    net = caffe.Net(*save_model(text, inputs), caffe.TEST)
    return net.forward(**inputs)["y"][0, 0]


@pytest.mark.parametrize("case", YOLO_CASES, ids=lambda case: case.name)
def test_yolo_detections_agree_with_a_plain_loop_and_opencvs_suppression(case, folder):
    is_v3, is_gaussian = "v3" in case.kind, "gaussian" in case.settings
    anchors = (
        [[(2, 1.5), (0.25, 0.5)], [(2.5, 1.5), (1, 2)]] if is_v3 else [[(1, 2), (2.5, 1.5)]] * 2
    )
    expected = []
    for image in range(2):
        rows = []
        for maps, sizes in zip(case.inputs.values(), anchors, strict=True):
            height, width = maps.shape[2:]
            for anchor, i, j in np.ndindex(2, height, width):
                *box, objectness, a, b, c = np.split(maps[image, :, i, j].astype(float), 2)[anchor]
                logits = np.array([a, b, c])
                scores = sigmoid(logits) if is_v3 else np.exp(logits) / np.exp(logits).sum()
                scores *= sigmoid(objectness)
                if is_gaussian:
                    scores *= 1 - np.mean([sigmoid(doubt) for doubt in box[1::2]])
                    box = box[::2]
                w, h = np.exp(box[2:]) * sizes[anchor] / [width, height]
                x, y = (j + sigmoid(box[0])) / width - w / 2, (i + sigmoid(box[1])) / height - h / 2
                rows += [[image, n + 1, score, x, y, w, h] for n, score in enumerate(scores)]
        rows = np.array(rows)
        kept = rows[cv2.dnn.NMSBoxes(rows[:, 3:].tolist(), rows[:, 2].tolist(), 0.15, 0.45)]
        assert 5 < len(kept) < (rows[:, 2] > 0.15).sum()
        kept[:, 5:] += kept[:, 3:5]
        expected += list(kept)
    assert_close(detections(case.text, case.inputs), expected)


def test_yolo_maps_with_other_channels_are_refused(folder):
    with pytest.raises(CupressoError, match=r"need maps of \(N, 16, H, W\)"):
        detections(YOLO_CASES[0].text, {"x": normal(1, 15, 2, 2), "finer": normal(1, 16, 4, 4)})


@pytest.mark.parametrize(
    ("settings", "bottoms", "rows", "columns"),
    [
        ("height_scale: 2 width_scale: 1 mode: NEAREST", "x", [0, 0, 1, 1], [0, 1, 2]),
        ("height: 3 width: 5", "x", [0, 0, 1], [0, 0, 1, 1, 2]),
        ("mode: NEAREST", "x model", [0, 0, 1], [0, 0, 1, 1, 2]),
        ("height_scale: 2 width_scale: 1 mode: BILINEAR", "x", np.linspace(0, 1, 4), [0, 1, 2]),
    ],
)
def test_upsample_as_converters_write_it(settings, bottoms, rows, columns):
    inputs = {"x": [[np.add.outer([0, 10], [0, 1, 2])]], "model": np.zeros((1, 1, 3, 5))}
    result = run_layers(layer("Upsample", f"upsample_param {{ {settings} }}", bottoms), inputs)
    assert_close(result.tops["y"][0, 0], np.add.outer(10 * np.array(rows), columns))


def pooling(stride, bottom, top):
    return layer(
        "Pooling", f"pooling_param {{ kernel_size: 2 stride: {stride} }}", bottom, top, top
    )


@pytest.mark.parametrize(("dialect", "side"), [("", 3), ('dialect: "darknet"', 4)])
def test_darknets_pooling_keeps_the_size(dialect, side):
    x = normal(1, 2, 4, 4)
    padded = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=-np.inf)
    expected = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (2, 3)).max((4, 5))
    result = run_layers(dialect + pooling(1, "x", "y"), {"x": x})
    assert_close(result.tops["y"], expected[:, :, :side, :side], 0)


def test_tiny_yolo_shows_darknets_pooling_by_what_it_joins():
    text = (
        pooling(2, "x", "a")
        + pooling(1, "a", "b")
        + layer("Convolution", "convolution_param { num_output: 1 kernel_size: 1 }", "b", "c", "c")
        + layer("Upsample", "", "c", "d", "d")
        + layer("Concat", "", "d x")
    )
    assert run_layers(text, {"x": normal(1, 2, 6, 6)}).tops["y"].shape == (1, 3, 6, 6)
