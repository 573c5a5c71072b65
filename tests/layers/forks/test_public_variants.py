"""Small layers, spellings and settings that public deploy nets take from various forks."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from cupresso.layers.core.fillers import Filler, Generator
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import parse_net
from cupresso.tools.caffe import main

from support.commands import run_main
from support.forks import REFINED, SSD_SETTINGS, save_model
from support.nets import LayerHarness, assert_close, input_layers, layer, normal, run_layers


def test_refinedet_is_ssd_on_the_priors_and_objects_of_its_first_stage(folder):
    def detect(settings, inputs):
        block = f"detection_output_param {{ {SSD_SETTINGS} {settings} }}"
        files = save_model(layer("DetectionOutput", block, " ".join(inputs)), inputs)
        return caffe.Net(*files, caffe.TEST).forward(**inputs)["y"][0, 0]

    found = detect("objectness_score: 0.4", REFINED)
    boxes, variances = REFINED["priors"].reshape(2, -1, 4)
    sizes, centres = boxes[:, 2:] - boxes[:, :2], (boxes[:, 2:] + boxes[:, :2]) / 2
    for image in range(2):
        moves = REFINED["moves"][image].reshape(-1, 4) * variances
        moved, halves = centres + moves[:, :2] * sizes, sizes * np.exp(moves[:, 2:]) / 2
        priors = np.stack([np.hstack([moved - halves, moved + halves]), variances])
        is_object = np.repeat(REFINED["objectness"][image, 1::2] >= 0.4, 3)
        inputs = {
            "offsets": REFINED["offsets"][image, None],
            "scores": REFINED["scores"][image, None] * is_object,
            "priors": priors.reshape(1, 2, -1),
        }
        assert_close(found[found[:, 0] == image, 1:], detect("", inputs)[:, 1:])


def test_clustered_priors_are_not_clipped_by_default():
    text = layer("PriorBoxClustered", "prior_box_param { width: 30 height: 4 }", "x image")
    result = run_layers(text, {"x": normal(1, 1, 1, 1), "image": normal(1, 1, 10, 20)})
    assert_close(result.tops["y"][0, 0], [-0.25, 0.3, 1.25, 0.7])


def test_use_blob_size_goes_with_a_second_bottom():
    settings = "interp_param { use_blob_size: true }"
    inputs = {"x": normal(1, 1, 2, 2), "model": normal(1, 3, 5, 4)}
    assert run_layers(layer("Interp", settings, "x model"), inputs).tops["y"].shape == (1, 1, 5, 4)
    with pytest.raises(caffe.CupressoError, match="use_blob_size must be true with two bottoms"):
        run_layers(layer("Interp", settings), inputs)


def test_the_msra_filler_allows_for_the_slope_of_the_rectifier():
    filler = Filler(pb.FillerParameter(type="msra", alpha=0.75))
    assert filler.values((1000, 50), Generator(0)).std() == pytest.approx(0.2 / 1.25, rel=0.02)


def test_deeplabs_old_syntax_is_read():
    net = parse_net(
        "layers { type: CONVOLUTION convolution_param { hole: 2 } }"
        "layers { type: INTERP interp_param { zoom_factor: 8 } }"
    ).message
    assert list(net.layer[0].convolution_param.dilation) == [2]
    assert (net.layer[1].type, net.layer[1].interp_param.zoom_factor) == ("Interp", 8)


def test_a_crop_in_the_old_syntax_aligns_its_bottoms():
    net = parse_net(
        'input: "x" input_dim: [1, 1, 8, 8] layers { type: CONVOLUTION bottom: "x" top: "wide" '
        "convolution_param { num_output: 1 kernel_size: 5 pad: 3 } }"
        'layers { type: CROP bottom: "wide" bottom: "x" top: "y" }'
    ).message
    assert list(net.layer[-1].crop_param.offset) == [1, 1]


def test_settings_for_memory_and_precision_are_dropped(caplog):
    plain = layer("ReLU")
    tuned = "richness: 200 mem_param { optimize_test: true } " + layer(
        "ReLU", "quantization_param { bw_layer_in: 8 }"
    )
    assert parse_net(tuned).message == parse_net(plain).message
    assert "ignoring richness, mem_param, quantization_param" in caplog.text


@pytest.mark.parametrize("size", ["unpool_size: 5", "unpool_h: 5 unpool_w: 5"])
def test_deconvnets_old_syntax_normalises_and_unpools(size, folder):
    window = "kernel_size: 2 stride: 2"
    Path("net.prototxt").write_text(
        'input: "x" input_dim: [1, 2, 5, 5] '
        'layers { type: POOLING bottom: "x" top: ["a", "mask"] '
        f"pooling_param {{ {window} }} }}"
        'layers { type: BN bottom: "a" top: "a" bn_param { bn_mode: INFERENCE '
        "scale_filler { value: 3 } shift_filler { value: 1 } } }"
        'layers { type: UNPOOLING bottom: ["a", "mask"] top: "y" '
        f"unpooling_param {{ unpool: MAX {window} {size} }} }}"
    )
    x, expected = normal(1, 2, 5, 5), np.zeros((1, 2, 5, 5))
    for channel, row, column in np.ndindex(2, 3, 3):
        square = np.s_[0, channel, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2]
        expected[square] = (3 * x[square] + 1) * (x[square] == x[square].max())
    assert_close(caffe.Net("net.prototxt", caffe.TEST).forward(x=x)["y"], expected)


@pytest.mark.parametrize(
    ("settings", "bottoms"),
    [("unpool: AVE unpool_size: 4", "x mask"), ("unpool_h: 4", "x mask"), ("unpool_size: 4", "x")],
)
def test_other_forms_of_unpooling_are_refused(settings, bottoms):
    with pytest.raises(caffe.CupressoError, match="Unpooling needs unpool: MAX"):
        parse_net(layer("Unpooling", f"unpooling_param {{ {settings} }}", bottoms))


def test_genets_batch_norm_keeps_an_unbiased_variance(folder):
    fillers = "scale_filler { value: 2 } bias_filler { value: 3 }"
    text = layer("CuDNNBatchNorm", f"cudnn_batch_norm_param {{ {fillers} }}")
    x, axes = normal(2, 3, 2, 2), (0, 2, 3)
    Path("net.prototxt").write_text(input_layers({"x": x.shape}) + text)
    filled = [blob.data.copy() for blob in caffe.Net("net.prototxt", caffe.TEST).params["layer"]]
    assert [set(each.flat) for each in filled] == [{2}, {3}, {0}, {0}]

    harness = LayerHarness(text, {"x": x}, "float64", parameters={"layer": filled})
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    assert_close(harness.run().tops["y"], 2 * (x - mean) / np.sqrt(variance + 1e-5) + 3)
    running = harness.net.backend.read(harness.net.layers[-1].blobs[3].data)
    np.testing.assert_allclose(running, 0.001 * x.var(axes, ddof=1, keepdims=True), rtol=1e-4)


@pytest.mark.parametrize("settings", ["", "batch_norm_param {}", "bn_param { bn_mode: LEARN }"])
def test_the_cudnn_batch_norm_of_other_forks_is_refused(settings):
    with pytest.raises(caffe.CupressoError, match="Only GENet's is read"):
        parse_net(layer("CuDNNBatchNorm", settings))


def test_tiling_spreads_consecutive_channels_over_a_square():
    x = normal(2, 18, 2, 4)
    y = run_layers(layer("Tiling", "tiling_param { tile_dim: 3 }"), {"x": x}).tops["y"]
    for row, column in np.ndindex(3, 3):
        assert_close(y[:, :, row::3, column::3], x[:, 3 * row + column :: 9])
    with pytest.raises(caffe.CupressoError, match="squares with a tile_dim of 2"):
        run_layers(layer("Tiling", "tiling_param { tile_dim: 2 }"), {"x": x})


def test_mask_pooling_multiplies_every_channel_by_the_mask():
    inputs = {"x": normal(2, 3, 4, 5), "mask": normal(2, 1, 4, 5)}
    y = run_layers(layer("MaskPooling", "", "x mask"), inputs).tops["y"]
    assert_close(y, inputs["x"] * inputs["mask"])


@pytest.mark.parametrize(
    ("settings", "sides"),
    [
        ("output_height: 8 output_width: 33", (8, 33)),
        ("output_height: 3 output_width: 1 factor_width: 0.7", (3, 7)),
    ],
)
def test_mask_resize_interpolates_from_the_first_corner(settings, sides):
    def line(values, new):
        old = len(values)
        places = np.arange(new) * old / new
        return np.interp(places, np.arange(old), values) * (places <= old - 0.5)

    x = expected = normal(2, 3, 4, 10)
    for axis, new in enumerate(sides, 2):
        expected = np.apply_along_axis(line, axis, expected, new)
    text = layer("MaskResize", f"mask_resize_param {{ {settings} }}")
    assert_close(run_layers(text, {"x": x}).tops["y"], expected)


def test_mask_resize_needs_a_size():
    with pytest.raises(caffe.CupressoError, match="a side of 4 would become 0"):
        run_layers(layer("MaskResize"), {"x": normal(1, 1, 4, 4)})


def test_regions_need_five_columns_only_when_the_net_runs(folder, caplog):
    text = layer("ROIPooling", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", "x regions")
    x = normal(1, 2, 3, 3)
    model, weights = save_model(text, {"x": x, "regions": np.zeros((1, 4))})
    net = caffe.Net(model, caffe.TEST)
    with pytest.raises(caffe.CupressoError, match=r"regions must be \(R, 5\), not \(1, 4\)"):
        net.forward()
    net.blobs["regions"].reshape(1, 5)
    y = net.forward(x=x, regions=np.float32([[0, 0, 0, 2, 2]]))["y"]
    assert_close(y, x.max((2, 3), keepdims=True))
    flags = f"--model={model}", f"--weights={weights}", "--output=model.onnx"
    assert run_main(main, "export", *flags) == 1
    assert "regions must be (R, 5), not (1, 4)" in caplog.text
