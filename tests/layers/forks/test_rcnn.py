"""ROIAlign, R-FCN's hard example mining, and what py-faster-rcnn's Python layers expect."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError

from support.forks import MINED, REGIONS, X
from support.nets import FAST_BACKENDS, assert_close, layer, normal, run_layers

GRID = "pooled_h: 2 pooled_w: 2 spatial_scale: 0.5"
# Interpolation is exact on a plane, so a bin's value tells where its samples lie.
PLANE = (100 * np.arange(8)[:, None] + np.arange(10.0))[None, None]
PAIRS = layer("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 1 }", "y", "z", "pairs")


def aligned(settings, region, after=""):
    text = layer("ROIAlign", settings, "x regions") + after
    (top,) = run_layers(text, {"x": PLANE, "regions": [[0, *region]]}).tops.values()
    return top[0, 0]


def plane_at(rows, columns):
    return 100 * np.array(rows)[:, None] + columns


@pytest.mark.parametrize("samples", [-1, 0, 1, 3])
@pytest.mark.parametrize("shift", [0, 0.5])
def test_roi_align_averages_around_the_centres_of_its_bins(samples, shift):
    settings = f"roi_align_param {{ {GRID} sampling_ratio: {samples} aligned: {shift > 0} }}"
    expected = plane_at([2.5, 4.5], [2.75, 6.25]) - 101 * shift
    assert_close(aligned(settings, [2, 3, 16, 11]), expected)


def test_roi_align_takes_the_edge_just_outside_the_map_and_zero_further_out():
    settings = f"roi_align_param {{ {GRID} sampling_ratio: 1 }}"
    assert_close(aligned(settings, [17, 2, 25, 6]), [[159, 0], [259, 0]])


def test_roi_align_warns_if_no_field_shows_its_meaning(caplog):
    aligned(f"roi_align_param {{ {GRID} sampling_ratio: 0 }}", [2, 3, 16, 11])
    assert "different ways" not in caplog.text
    aligned(f"roi_align_param {{ {GRID} }}", [2, 3, 16, 11])
    assert "different ways" in caplog.text


def test_cascade_rcnn_samples_the_corners_of_the_bins():
    settings = f"roi_pooling_param {{ {GRID} pad_ratio: 0.25 }}"
    corners = aligned(settings, [5, 3, 8, 10], 'dialect: "cascade-rcnn"')
    assert_close(corners, plane_at([0, 2.75, 5.5], [1.5, 2.75, 4]))
    centres = aligned(settings, [5, 3, 8, 10], PAIRS)
    assert_close(centres, plane_at([1.375, 4.125], [2.125, 3.375]))


def test_roi_align_with_the_block_of_roi_pooling_is_otherwise_ambiguous():
    with pytest.raises(CupressoError, match="different meanings"):
        aligned(f"roi_pooling_param {{ {GRID} }}", [2, 3, 16, 11])


def test_pad_ratio_widens_the_regions_of_roi_pooling():
    wider = REGIONS.copy()
    margins = (REGIONS[:, 3:] - REGIONS[:, 1:3] + 1) / 4
    wider[:, 1:3] -= margins
    wider[:, 3:] += margins
    tops = [
        run_layers(
            layer("ROIPooling", f"roi_pooling_param {{ {GRID} pad_ratio: {ratio} }}", "x r"),
            {**X, "r": regions},
        ).tops
        for ratio, regions in [(0.25, REGIONS), (0, wider)]
    ]
    assert_close(*tops, 0)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_the_hardest_regions_of_each_image_are_kept(backend):
    settings = "box_annotator_ohem_param { roi_per_img: 2 }"
    inputs = MINED | {"losses": np.array([1, 0, 5, 3, 0.5, 3])}
    text = layer("BoxAnnotatorOHEM", settings, " ".join(inputs), "labels kept_weights")
    tops = run_layers(text, inputs, backend).tops
    assert tops["labels"].ravel().tolist() == [-1, 4, 2, 2, 1, -1]
    kept = np.array([0, 1, 1, 1, 1, 0])[:, None]
    assert_close(tops["kept_weights"], (inputs["weights"] * kept)[..., None, None], 0)


def test_the_third_top_holds_the_loss_of_each_region():
    x, labels = normal(3, 4), np.array([2, -1, 0])
    text = layer("SoftmaxWithLossOHEM", "loss_param { ignore_label: -1 }", "x label", "y p each")
    expected = (np.log(np.exp(x).sum(1)) - x[range(3), labels]) * (labels >= 0)
    result = run_layers(text, {"x": x, "label": labels})
    assert_close(result.tops["each"], expected)
    assert result.loss == pytest.approx(expected.sum() / 2)


@pytest.mark.parametrize(
    ("mode", "divisor"),
    [("FULL", 6), ("VALID", 6), ("BATCH_SIZE", 2), ("NONE", 1), ("PRE_FIXED", 128)],
)
def test_smooth_l1_sums_over_the_channels_of_each_region(mode, divisor):
    a, b, weights = (normal(2, 4, 3, 1, seed=seed) for seed in range(3))
    settings = f"loss_param {{ normalization: {mode} pre_fixed_normalizer: 128 }}"
    text = layer("SmoothL1LossOHEM", settings, "a b w", "y each")
    result = run_layers(text, {"a": a, "b": b, "w": weights})
    errors = abs((a - b) * weights)
    expected = np.where(errors < 1, errors**2 / 2, errors - 0.5).sum(1, keepdims=True)
    assert_close(result.tops["each"], expected)
    assert result.loss == pytest.approx(expected.sum() / divisor)


@pytest.mark.parametrize(("phase", "name"), [(caffe.TRAIN, "TRAIN"), (caffe.TEST, "TEST")])
def test_python_layers_have_the_attributes_of_both_forks(phase, name, folder, monkeypatch):
    class Probe(caffe.Layer):
        def setup(self, bottom, top):
            seen.append((self.param_str, self.param_str_, str(self.phase), self.phase))

        def reshape(self, bottom, top):
            top[0].reshape(1)

    seen = []
    monkeypatch.setitem(sys.modules, "probe", SimpleNamespace(Probe=Probe))
    settings = 'python_param { module: "probe" layer: "Probe" param_str: "k: 1" }'
    Path("net.prototxt").write_text(layer("Python", settings, ""))
    caffe.Net("net.prototxt", phase)
    assert seen == [("k: 1", "k: 1", name, phase)]
